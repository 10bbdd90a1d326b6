"""The handshake in which the ranks agree on a session and learn who the others are.

A launcher's store outlives a restart, so it may hold the keys of an earlier attempt. Each attempt therefore keeps its
keys under a new session name. A worker posts a new token, and rank 0 posts the session's name under that token.
"""

import json
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from longstraw.config.units import duration
from longstraw.errors import RankFailure
from longstraw.parallel.watchdog import FailedRank, prepare_store

_POLL_SECONDS = 0.02

Member = dict[str, Any]  # what a rank says about itself, as JSON


def host_session(
    store: Any, member: Member, ranks: int, timeout: float, find_dead_rank: Callable[[], FailedRank | None]
) -> tuple[str, list[Member]]:
    """On rank 0, open a session and wait for all workers. Return its name and its members, by rank."""
    session = f"longstraw/{uuid.uuid4().hex}"
    deadline = time.monotonic() + timeout
    prepare_store(dist.PrefixStore(session, store), ranks)
    workers = range(1, ranks)
    while missing := [rank for rank in workers if not store.check([f"{session}/member/{rank}"])]:
        for rank in missing:
            token_key = f"longstraw/token/{rank}"
            if store.check([token_key]):
                store.set(f"longstraw/session/{store.get(token_key).decode()}", session)
        if dead := find_dead_rank():
            rank, what_happened = dead
            raise RankFailure(f"Rank {rank} {what_happened} as it started.")
        if time.monotonic() > deadline:
            raise RankFailure(f"Rank {missing[0]} has not joined in {duration(timeout)}.")
        time.sleep(_POLL_SECONDS)
    members = [member] + [json.loads(store.get(f"{session}/member/{rank}")) for rank in workers]
    store.set(f"{session}/members", json.dumps(members))
    return session, members


def join_session(store: Any, member: Member, rank: int, timeout: float) -> tuple[str, list[Member]]:
    """On a worker, join rank 0's session. Return its name and its members, by rank."""
    token = uuid.uuid4().hex
    deadline = time.monotonic() + timeout

    def wait_for(key: str) -> str:
        while not store.check([key]):
            if time.monotonic() > deadline:
                raise RankFailure(f"Rank 0 has not brought all ranks together in {duration(timeout)}.")
            time.sleep(_POLL_SECONDS)
        return store.get(key).decode()

    store.set(f"longstraw/token/{rank}", token)
    session = wait_for(f"longstraw/session/{token}")
    store.set(f"{session}/member/{rank}", json.dumps(member))
    return session, json.loads(wait_for(f"{session}/members"))
