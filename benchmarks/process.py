"""Running a benchmark in a process of its own, and measuring its memory from outside.

The caller must import no torch, or its own memory would count in the child's peak.
"""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any


def measure(module: str, *arguments: str) -> dict[str, Any]:
    """The last line of JSON that the module prints, which starts with `seconds`, and its peak resident memory."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", module, *arguments], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"{output}\n{module} {' '.join(arguments)} failed with exit code {process.returncode}.")
    result = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith('{"seconds"')))
    return {**result, "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
