import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
from tests.kernels.compiling import SHARED_BYTES

WIDTHS = {
    "widest": ["paged-256", "decode-576", "sparse-576", "indexer-256"],
    "others": ["paged-128", "decode-128", "decode-256", "indexer-128"],
}


@pytest.mark.default_cases("89-widest")
@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("chip", SHARED_BYTES)
def test_each_kernel_compiles_within_the_chips_shared_memory(chip, widths, request, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compiling", str(chip), *WIDTHS[widths]]
    done = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    assert {kernel.split()[0] for kernel in shared} == set(WIDTHS[widths])
    assert not {kernel: size for kernel, size in shared.items() if size > SHARED_BYTES[chip]}
