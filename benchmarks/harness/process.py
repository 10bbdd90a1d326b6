"""Running a benchmark in a process of its own, and measuring its memory from outside.

The caller must import no torch, or its own memory would count in the child's peak.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def run(module: str, *arguments: str, source: Path | None = None) -> tuple[int, str, int]:
    """The exit code, all that was printed, and the peak resident memory. `source` holds another longstraw."""
    environment = os.environ | ({"PYTHONPATH": str(source.absolute())} if source else {})
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", module, *arguments], stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        return process.returncode, log.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_to_the_end(module: str, *arguments: str, source: Path | None = None) -> tuple[str, int]:
    code, output, peak_bytes = run(module, *arguments, source=source)
    if code:
        raise SystemExit(f"{output}\n{module} {' '.join(arguments)} failed with exit code {code}.")
    return output, peak_bytes


def measure(module: str, *arguments: str, first_key: str = "seconds") -> dict[str, Any]:
    """The last line of JSON that the module prints, which starts with `first_key`, and its peak resident memory."""
    output, peak_bytes = run_to_the_end(module, *arguments)
    result = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith(f'{{"{first_key}"')))
    return {**result, "peak_bytes": peak_bytes}
