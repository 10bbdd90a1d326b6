"""Starts the workers as child processes of rank 0, and makes sure that none outlives it."""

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
from longstraw.parallel.watchdog import FailedRank

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_EXIT = 5.0
# The parent's search path finds the same longstraw. The user's program is never imported, so it needs no main guard.
_PROGRAM = (
    "import json, runpy, sys; "
    "sys.path[:] = json.loads(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), {}, '__main__')"
)


class LocalWorkers:
    """Ranks 1 and up on this machine, and the store through which they join, which listens only on loopback."""

    def __init__(self, ranks: int, port: int | None, timeout: float) -> None:
        try:
            listener = socket.create_server((_LOOPBACK, port or 0))
        except OSError as error:
            raise UserError(
                f"Cannot listen on master_port {port}: {error.strerror}. Unset it for a free one."
            ) from None
        self._ranks = ranks
        self._port = listener.getsockname()[1]
        self.store = dist.TCPStore(
            _LOOPBACK,
            self._port,
            world_size=ranks,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, module: str, arguments: Sequence[str], threads: int, on_gpu: bool) -> None:
        """Run `module` as a program once for each worker, with the environment that torchrun would give it."""
        search_path = json.dumps([str(entry) for entry in sys.path])
        command = [sys.executable, "-P", "-c", _PROGRAM, search_path, module, *arguments]
        for rank in range(1, self._ranks):
            local_rank = (torch.cuda.current_device() + rank) % torch.cuda.device_count() if on_gpu else rank
            environment = {
                **os.environ,
                "RANK": str(rank),
                "LOCAL_RANK": str(local_rank),
                "WORLD_SIZE": str(self._ranks),
                "LOCAL_WORLD_SIZE": str(self._ranks),
                "MASTER_ADDR": _LOOPBACK,
                "MASTER_PORT": str(self._port),
                "OMP_NUM_THREADS": str(threads),
                "TORCHELASTIC_MAX_RESTARTS": "0",
            }
            # In a session of its own, so that Ctrl-C reaches only rank 0.
            self._processes[rank] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True
            )

    def find_dead_rank(self) -> FailedRank | None:
        """Return the first worker whose process has ended with an error, if any has."""
        for rank, process in self._processes.items():
            code = process.poll()
            if not code:
                continue
            if code < 0:
                return rank, f"was killed by {signal.Signals(-code).name}"
            return rank, f"exited with code {code}"
        return None

    def close(self, waits: bool) -> None:
        """Kill the workers. If `waits`, they first get a few seconds to exit by themselves."""
        deadline = time.monotonic() + (_SECONDS_TO_EXIT if waits else 0.0)
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.wait()


def exit_with_parent(parent: int) -> None:
    """In a worker, exit as soon as rank 0's process is gone. A thread watches, as the main thread may be blocked."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        with suppress(OSError):
            if os.environ["RANK"] == "1":
                print(f"longstraw: Rank 0 (process {parent}) has died, so the others end.", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=watch, name="longstraw-parent", daemon=True).start()


def kill_hung_parent(parent: int) -> None:
    """In a worker, kill a rank 0 that is frozen and so cannot end itself, and then exit."""
    if os.getppid() != parent:
        return
    with suppress(OSError):
        os.write(2, f"longstraw: Rank 0 (process {parent}) hangs, so it is killed.\n".encode())
        os.kill(parent, signal.SIGKILL)
    os._exit(1)
