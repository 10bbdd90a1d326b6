"""Bringing a run's ranks together, whoever started them, and parting them again."""

import atexit
import json
import os
import platform
import signal
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from longstraw.compat.distributed import abort_process_groups
from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import duration, parse_duration
from longstraw.errors import RankFailure, UserError, exit_code
from longstraw.parallel.launch.local_workers import LocalWorkers
from longstraw.parallel.watchdog import Watchdog, let_others_hear, prepare_store
from longstraw.parallel.world import NO_TIMEOUT, World
from longstraw.records.launcher import Launcher

_LEAST_SECONDS_TO_JOIN = 120.0  # importing torch takes long where many ranks share few cores


def require_devices(config: LongStrawConfig) -> None:
    launcher, gpus = Launcher.find(), torch.cuda.device_count()
    is_launched = launcher is not None and launcher.ranks > 1
    wanted = launcher.local_rank + 1 if launcher and is_launched else config.num_gpus
    if config.device != "cpu" and wanted > max(gpus, 1) and (gpus or not is_launched):
        raise UserError(
            f"num_gpus is {config.num_gpus}, but this machine has {gpus or 'no'} GPU{'s' * (gpus != 1)}. "
            "Ask for fewer, or set device to cpu for ranks that are CPU processes."
        )


def local_ranks(config: LongStrawConfig) -> int:
    """How many share this machine's memory."""
    launcher = Launcher.find()
    if launcher and launcher.ranks > 1:
        return launcher.local_ranks
    return min(config.num_gpus, (config.device != "cpu" and torch.cuda.device_count()) or config.num_gpus)


@contextmanager
def sharing_cores(ranks: int) -> Iterator[None]:
    """OMP_NUM_THREADS, if it is set, counts one rank's threads."""
    threads = torch.get_num_threads()
    shares = ranks > 1 and "OMP_NUM_THREADS" not in os.environ
    try:
        if shares:
            torch.set_num_threads(max(1, threads // ranks))
        yield
    finally:
        if shares:
            torch.set_num_threads(threads)


class Rendezvous:
    """Under a launcher the ranks meet on entry. Otherwise this process is alone until it `start`s the others."""

    def __init__(self, config: LongStrawConfig) -> None:
        self._config, self._launcher, self._undo = config, Launcher.find(), ExitStack()
        self._children: LocalWorkers | None = None
        self.world = World()
        self.last_words: Callable[[BaseException], None] = lambda error: None  # before an exit that unwinds nothing
        self.launchers = [Launcher.identity()] if self._launcher and self._launcher.restarts else []

    def __enter__(self) -> Self:
        if self._launcher and self._launcher.ranks > 1:
            require_devices(self._config)
            if _is_on_gpu(self._config):
                torch.cuda.set_device(self._launcher.local_rank)
            try:
                self._join(self._config, _launchers_store(), self._launcher.rank, self._launcher.ranks)
            except BaseException as error:
                self.__exit__(type(error), error, None)
                raise
        return self

    def start(self, config: LongStrawConfig, module: str) -> bool:
        """Return whether there were any to start. `module` gets this process's id, and the settings to join with."""
        if config.num_gpus == 1 or self.world.watchdog:
            return False
        if dist.is_initialized():
            raise UserError("torch.distributed is in use, so longstraw cannot start ranks. Launch all with torchrun.")
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
        for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
            if loopback:
                os.environ[name] = loopback
                self._undo.callback(os.environ.pop, name, None)
        self._undo.enter_context(sharing_cores(config.num_gpus))
        self._children = LocalWorkers(config.num_gpus, config.master_port, _seconds_to_join(config))
        settings = json.dumps({"device": config.device, "rank_timeout": config.rank_timeout})
        self._children.start(module, [str(os.getpid()), settings], torch.get_num_threads(), _is_on_gpu(config))
        self._join(config, self._children.store, 0, config.num_gpus)
        return True

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Raises the cause that was told first, if that is another."""
        watch, cause = self.world.watchdog, error
        with self._undo:
            if watch and error:
                cause = watch.end(error)
            if watch:
                watch.close()
            if self._children:
                self._children.close(waits=error is None)
            elif watch and error:
                let_others_hear()
            if watch and cause and not self._children and not self._can_part():
                atexit.register(os._exit, exit_code(cause))  # torch would wait for that collective for ever
                self._undo.pop_all()
        if cause and cause is not error:
            raise cause from None

    def _can_part(self) -> bool:
        works = [cp_group.unfinished for cp_group in (self.world.world_group, self.world.cp_group)]
        return all(work is None or work.is_completed() for work in works)

    def _join(self, config: LongStrawConfig, store: Any, rank: int, ranks: int) -> None:
        own = {"name": f"Rank {rank} (process {os.getpid()} on {platform.node()})", "launchers": self.launchers}
        seconds = _seconds_to_join(config)
        session, members = (
            _greet(store, own, ranks, seconds, self._children) if rank == 0 else _report(store, own, rank, seconds)
        )
        self.launchers = sorted({launcher for member in members for launcher in member["launchers"]})
        names = [member["name"] for member in members]
        watch = Watchdog(dist.PrefixStore(session, store.clone()), rank, names, parse_duration(config.rank_timeout))
        watch.last_words = lambda error: self.last_words(error)
        if self._children:
            watch.dead_rank = self._children.dead_rank
        self._undo.callback(watch.close)
        watch.start()
        if not dist.is_initialized():
            with watch.collective():
                groups = dist.PrefixStore(f"{session}/groups", store)
                dist.init_process_group("gloo", timeout=NO_TIMEOUT, world_size=ranks, rank=rank, store=groups)
            self._undo.callback(_part, _is_on_gpu(config))
        self.world = World(watch, "cuda" if _is_on_gpu(config) else "cpu")

    def exit_with_rank0(self, parent: int) -> None:
        """For a child. A leader that is frozen could not end itself."""

        def on_silence(rank: int) -> None:
            if rank == 0 and os.getppid() == parent:
                with suppress(OSError):
                    os.write(2, f"longstraw: Rank 0 (process {parent}) hangs, so it is killed.\n".encode())
                    os.kill(parent, signal.SIGKILL)
                os._exit(1)

        assert self.world.watchdog is not None
        self.world.watchdog.on_silence = on_silence


def _greet(store: Any, own: Any, ranks: int, seconds: float, children: LocalWorkers | None) -> tuple[str, list[Any]]:
    """A launcher's store outlives a restart. So keys lie under a new session, which each rank hears by a new token."""
    session, deadline = f"longstraw/{uuid.uuid4().hex}", time.monotonic() + seconds
    prepare_store(dist.PrefixStore(session, store), ranks)
    while missing := [rank for rank in range(1, ranks) if not store.check([f"{session}/member/{rank}"])]:
        for key in (f"longstraw/token/{rank}" for rank in missing):
            if store.check([key]):
                store.set(f"longstraw/session/{store.get(key).decode()}", session)
        if children and (dead := children.dead_rank()):
            raise RankFailure(f"Rank {dead[0]} {dead[1]} as it started.")
        if time.monotonic() > deadline:
            raise RankFailure(f"Rank {missing[0]} has not joined in {duration(seconds)}.")
        time.sleep(0.02)
    members = [own, *(json.loads(store.get(f"{session}/member/{rank}")) for rank in range(1, ranks))]
    store.set(f"{session}/members", json.dumps(members))
    return session, members


def _report(store: Any, own: Any, rank: int, seconds: float) -> tuple[str, list[Any]]:
    token, deadline = uuid.uuid4().hex, time.monotonic() + seconds

    def awaited(key: str) -> str:
        while not store.check([key]):
            if time.monotonic() > deadline:
                raise RankFailure(f"Rank 0 has not brought all ranks together in {duration(seconds)}.")
            time.sleep(0.02)
        return store.get(key).decode()

    store.set(f"longstraw/token/{rank}", token)
    session = awaited(f"longstraw/session/{token}")
    store.set(f"{session}/member/{rank}", json.dumps(own))
    return session, json.loads(awaited(f"{session}/members"))


@cache
def _launchers_store() -> Any:
    """Once a process: its host may be rank 0, which must not close it between two runs."""
    return next(dist.rendezvous("env://"))[0]


def _part(on_gpu: bool) -> None:
    """Destroying an NCCL group waits for its collectives, which a dead rank never ends."""
    if on_gpu:
        abort_process_groups()
    else:
        dist.destroy_process_group()


def _is_on_gpu(config: LongStrawConfig) -> bool:
    return config.device != "cpu" and torch.cuda.is_available()


def _seconds_to_join(config: LongStrawConfig) -> float:
    return max(_LEAST_SECONDS_TO_JOIN, parse_duration(config.rank_timeout))
