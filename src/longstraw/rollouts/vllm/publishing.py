"""Publishing versions of the weights in the run's folder, and removing each once no batch needs it."""

import secrets
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import xxhash

from longstraw.records.output import writing
from longstraw.records.output_dir import PUBLISHED
from longstraw.rollouts.vllm.pool import ServerPool
from longstraw.rollouts.vllm.server import Published

SaveWeights = Callable[[Path], None]  # writes the present weights to a new folder. Only the main thread may call it.

_SECONDS_TO_UNLOAD = 3.0  # as the run ends


class Publisher:
    """A version's name tells the run, this start of it and the step, as vLLM caches prefixes by name and path."""

    def __init__(self, run: Path, pool: ServerPool, is_adapter: bool) -> None:
        self._folder = run / PUBLISHED
        self._prefix = f"longstraw-{xxhash.xxh32_hexdigest(bytes(run))}-{secrets.token_hex(4)}"
        self._pool = pool
        self._is_adapter = is_adapter
        self._users = Counter[Published]()
        self._unloadings: list[Future[Any]] = []
        self._count = 0
        self._lock = threading.Lock()
        shutil.rmtree(self._folder, ignore_errors=True)

    def acquire(self, version: int, save: SaveWeights) -> Published:
        """Return the present weights, of this version, as published. `release` them once no request can need them."""
        with self._lock:
            for weights in self._users:
                if weights.version == version:
                    self._users[weights] += 1
                    return weights
        self._count += 1
        weights = Published(self._folder / f"{self._prefix}-step{version}.{self._count}", version, self._is_adapter)
        with writing(self._folder):
            save(weights.folder)
        with self._lock:
            self._users[weights] += 1
        return weights

    def release(self, weights: Published) -> None:
        with self._lock:
            self._users[weights] -= 1
            if self._users[weights] > 0:
                return
            del self._users[weights]
            unloading = self._pool.unload(weights)
            self._unloadings = [*(each for each in self._unloadings if not each.done()), unloading]
        shutil.rmtree(weights.folder, ignore_errors=True)

    def close(self) -> None:
        """The folders go last, as vLLM dies if a request needs an evicted adapter that it cannot read again."""
        wait(self._unloadings, _SECONDS_TO_UNLOAD)
        self._pool.cancel_requests()
        with self._lock:
            unloadings = list(map(self._pool.unload, self._users))
        wait(unloadings, _SECONDS_TO_UNLOAD)
        shutil.rmtree(self._folder, ignore_errors=True)
