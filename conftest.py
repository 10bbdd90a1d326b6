"""Triton decides on import whether it interprets, and the tests' own conftest imports it through transformers."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
