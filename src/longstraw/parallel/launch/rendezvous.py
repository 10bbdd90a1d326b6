"""Connects a run's ranks, whether a launcher or rank 0 started them, and disconnects them at the end."""

import atexit
import json
import os
import platform
import socket
from contextlib import ExitStack
from functools import cache
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from longstraw.compat.distributed import abort_process_groups
from longstraw.config.units import parse_duration
from longstraw.config.views import ParallelSettings
from longstraw.errors import UserError, exit_code
from longstraw.parallel.launch.handshake import host_session, join_session
from longstraw.parallel.launch.local_workers import LocalWorkers, kill_hung_parent
from longstraw.parallel.launch.resources import require_devices, sharing_cores
from longstraw.parallel.signals import SignalHandler
from longstraw.parallel.watchdog import FailedRank, Watchdog, wait_for_others_to_poll
from longstraw.parallel.world import NO_TIMEOUT, World
from longstraw.records.launcher import Launcher

_LEAST_SECONDS_TO_JOIN = 120.0  # importing torch takes long where many ranks share few cores


class Rendezvous:
    """A context in which `world` holds the run's ranks.

    Under a launcher such as torchrun, the ranks connect on entry. Otherwise this process is alone until it calls
    `start_workers`. A worker that was started in that way passes rank 0's process id as `parent`.
    """

    def __init__(self, settings: ParallelSettings, signals: SignalHandler, parent: int | None = None) -> None:
        self._settings = settings
        self.signals = signals
        self._parent = parent
        self._launcher = Launcher.find()
        self._undo = ExitStack()
        self._local_workers: LocalWorkers | None = None
        self.world = World()
        # The identities of the launchers that may restart this run. Once the ranks are connected, it has all of theirs.
        self.launchers = [Launcher.identity()] if self._launcher and self._launcher.restarts else []

    def __enter__(self) -> Self:
        if self._launcher and self._launcher.ranks > 1:
            require_devices(self._settings)
            if _is_on_gpu(self._settings):
                torch.cuda.set_device(self._launcher.local_rank)
            try:
                self._connect(self._settings, _launchers_store(), self._launcher.rank, self._launcher.ranks)
            except BaseException as error:
                self.__exit__(type(error), error, None)
                raise
        return self

    def start_workers(self, settings: ParallelSettings, module: str) -> bool:
        """Start the workers that `settings` need and no launcher has started, and return whether there were any.

        Each runs `module` as a program, whose arguments are this process's id and the settings to connect with.
        """
        if settings.num_gpus == 1 or self.world.watchdog:
            return False
        if dist.is_initialized():
            raise UserError("torch.distributed is in use, so longstraw cannot start ranks. Launch all with torchrun.")
        self._default_to_loopback()
        self._undo.enter_context(sharing_cores(settings.num_gpus))
        self._local_workers = LocalWorkers(settings.num_gpus, settings.master_port, _seconds_to_join(settings))
        connection = json.dumps({"device": settings.device, "rank_timeout": settings.rank_timeout})
        arguments = [str(os.getpid()), connection]
        self._local_workers.start(module, arguments, torch.get_num_threads(), _is_on_gpu(settings))
        self._connect(settings, self._local_workers.store, 0, settings.num_gpus)
        return True

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Disconnect. If another rank reported an error before this one did, raise that error instead."""
        watchdog = self.world.watchdog
        cause = error
        with self._undo:
            if watchdog:
                if error:
                    cause = watchdog.end(error)
                watchdog.close()
            if self._local_workers:
                self._local_workers.close(waits=error is None)
            elif watchdog and cause:
                wait_for_others_to_poll()
                if self.world.has_unfinished_collective:
                    atexit.register(os._exit, exit_code(cause))  # torch would wait for that collective for ever
                    self._undo.pop_all()
        if cause and cause is not error:
            raise cause from None

    def _default_to_loopback(self) -> None:
        """Have gloo and NCCL use the loopback interface, unless the user has chosen another."""
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if loopback and variable not in os.environ:
                os.environ[variable] = loopback
                self._undo.callback(os.environ.pop, variable, None)

    def _connect(self, settings: ParallelSettings, store: Any, rank: int, ranks: int) -> None:
        """Do the handshake, start the watchdog, and create the process groups."""
        member = {
            "name": f"Rank {rank} (process {os.getpid()} on {platform.node()})",
            "launchers": self.launchers,
            "debug_level": dist.get_debug_level().name,
        }
        if rank == 0:
            session, members = host_session(store, member, ranks, _seconds_to_join(settings), self._find_dead_rank)
        else:
            session, members = join_session(store, member, rank, _seconds_to_join(settings))
        self.launchers = sorted(set().union(*(member["launchers"] for member in members)))
        # At the level DETAIL every group has a second one that checks it, and a rank would wait for ever to share that
        # with a rank at another level. So all take rank 0's.
        self._undo.callback(dist.set_debug_level, dist.get_debug_level())
        dist.set_debug_level(getattr(dist.DebugLevel, members[0]["debug_level"]))

        watchdog = Watchdog(
            dist.PrefixStore(session, store.clone()),
            rank,
            names=[member["name"] for member in members],
            timeout=parse_duration(settings.rank_timeout),
            signals=self.signals,
            find_dead_rank=self._find_dead_rank,
            on_silence=self._on_silence,
        )
        self._undo.callback(watchdog.close)
        watchdog.start()

        on_gpu = _is_on_gpu(settings)
        if not dist.is_initialized():
            with watchdog.working(is_timed=True), watchdog.collective():
                group_store = dist.PrefixStore(f"{session}/groups", store)
                dist.init_process_group("gloo", timeout=NO_TIMEOUT, world_size=ranks, rank=rank, store=group_store)
            # Destroying an NCCL group waits for its collectives, which a dead rank never finishes.
            self._undo.callback(abort_process_groups if on_gpu else dist.destroy_process_group)
        self.world = World(watchdog, "cuda" if on_gpu else "cpu", self.signals)

    def _find_dead_rank(self) -> FailedRank | None:
        return self._local_workers.find_dead_rank() if self._local_workers else None

    def _on_silence(self, rank: int) -> None:
        if rank == 0 and self._parent is not None:
            kill_hung_parent(self._parent)


@cache
def _launchers_store() -> Any:
    """Connect to the launcher's store, once a process. Its host may be rank 0, which must keep it open between runs."""
    store, _, _ = next(dist.rendezvous("env://"))
    return store


def _is_on_gpu(settings: ParallelSettings) -> bool:
    return settings.device != "cpu" and torch.cuda.is_available()


def _seconds_to_join(settings: ParallelSettings) -> float:
    return max(_LEAST_SECONDS_TO_JOIN, parse_duration(settings.rank_timeout))
