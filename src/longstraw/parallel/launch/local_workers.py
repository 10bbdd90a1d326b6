"""Starting the other ranks on this machine, and making sure that none outlives the leader."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from longstraw.errors import UserError

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_LEAVE = 5.0
# The parent's search path finds the same longstraw. The user's program is never imported, so it needs no main guard.
_PROGRAM = "import json, runpy, sys; sys.path[:] = json.loads(sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), {}, '__main__')"  # noqa: E501


class LocalWorkers:
    def __init__(self, ranks: int, port: int | None, seconds: float) -> None:
        """The store listens on this machine alone."""
        try:
            listener = socket.create_server((_LOOPBACK, port or 0))
        except OSError as error:
            raise UserError(
                f"Cannot listen on master_port {port}: {error.strerror}. Unset it for a free one."
            ) from None
        self._ranks, self._port = ranks, listener.getsockname()[1]
        self.store = dist.TCPStore(
            _LOOPBACK, self._port, ranks, True, timedelta(seconds=seconds), False, master_listen_fd=listener.detach()
        )
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, module: str, arguments: Sequence[str], threads: int, on_gpu: bool) -> None:
        """Each has a session of its own, so that Ctrl-C reaches the leader alone."""
        command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps(list(map(str, sys.path))), module, *arguments]
        shared = {"WORLD_SIZE": self._ranks, "LOCAL_WORLD_SIZE": self._ranks, "OMP_NUM_THREADS": threads}
        shared_text = {name: str(value) for name, value in shared.items()}
        shared_text |= {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(self._port), "TORCHELASTIC_MAX_RESTARTS": "0"}
        for rank in range(1, self._ranks):
            device = (torch.cuda.current_device() + rank) % torch.cuda.device_count() if on_gpu else rank
            environment = {**os.environ, **shared_text, "RANK": str(rank), "LOCAL_RANK": str(device)}
            self._processes[rank] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True
            )

    def dead_rank(self) -> tuple[int, str] | None:
        for rank, process in self._processes.items():
            if code := process.poll():
                return rank, f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return None

    def close(self, waits: bool) -> None:
        deadline = time.monotonic() + _SECONDS_TO_LEAVE * waits
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.wait()


def leave_with(parent: int) -> None:
    """For a child. Its main thread may be blocked when the leader dies."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        with suppress(OSError):
            if os.environ["RANK"] == "1":
                print(f"longstraw: Rank 0 (process {parent}) has died, so the others end.", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=watch, name="longstraw-parent", daemon=True).start()
