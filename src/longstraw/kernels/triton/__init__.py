"""Triton kernels. They multiply in the inputs' type and sum in fp32, and never wait for the device.

These modules import Triton, so each is imported only when the registry tries its kernel. In every tensor that they
take, the last axis must be contiguous. Upper-case arguments are constants for which a kernel is compiled.
"""
