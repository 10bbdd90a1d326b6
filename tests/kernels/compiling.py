"""Compiles each kernel for one chip, as its launcher would, and prints the shared memory that each takes.

It runs as a process of its own, since Triton decides on import whether it interprets.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from longstraw.kernels.registry import Case
from tests.kernels import formulas

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def case(*shape, **options):
    return Case(torch.device("cpu"), torch.bfloat16, *shape, **options)


# The tiles depend on the width, and these are the widest of each size.
LAUNCHES = {
    "paged-128": lambda: formulas.paged(case(128, 128, 4), 1, 32, [], None, False),
    "paged-256": lambda: formulas.paged(case(256, 256, 2, softcap=50.0), 1, 32, [], 16, False),
    "decode-128": lambda: formulas.decoded(case(128, 128, 8), [1] * 8, 0, 2, None),
    "decode-256": lambda: formulas.decoded(case(256, 256, 8, softcap=50.0), [1] * 8, 0, 2, 16),
    "decode-576": lambda: formulas.decoded(case(576, 512, 64, is_latent=True), [1] * 2, 0, 2, None),
    "sparse-576": lambda: formulas.sparse(case(576, 512, 64), 1, 2, [2048], 2048),
    "indexer-128": lambda: formulas.index_scores(case(128, group=32), 1, 64, 128, True),
    "indexer-256": lambda: formulas.index_scores(case(256, group=32), 1, 64, 128, True),
}


def main(chip, names):
    target, run, shared = GPUTarget("cuda", chip, 32), JITFunction.run, {}
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    properties = SimpleNamespace(shared_memory_per_block_optin=SHARED_BYTES[chip], multi_processor_count=100)
    torch.cuda.get_device_properties = lambda _: properties

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"]
        key = f"{name} {compiled.name}"
        shared[key] = max(shared.get(key, 0), compiled.metadata.shared)

    JITFunction.run = compile_only
    for name in names:
        LAUNCHES[name]()
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
