"""One step's snapshots on all ranks: what they hold, finding the one to go on from, and setting a bad one aside."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from longstraw.context import RunContext
from longstraw.data.digests import digest
from longstraw.errors import UserError
from longstraw.parallel.shards import local_tensor
from longstraw.records.manifest import saved_steps
from longstraw.records.output_dir import set_aside
from longstraw.records.snapshots import (
    UnusableSnapshot,
    manifest_numbers,
    manifest_path,
    rank_folder,
    read_manifest,
    remove_snapshots,
    snapshot_folder,
)
from longstraw.snapshots.files import SnapshotFiles
from longstraw.snapshots.record import Part, Record
from longstraw.snapshots.step_state import StepState
from longstraw.train.optimizer import Optimizer
from longstraw.train.setup.identity import checksum

_GRADIENT = "gradient"  # the key of the record of the weights' gradient
_SECONDS_PER_WAIT = 1.0


class SnapshotStore:
    """All ranks make the same calls, but for those that wait."""

    def __init__(self, context: RunContext, optimizer: Optimizer, digests: Mapping[str, Any], step: int) -> None:
        self._context = context
        self._world = context.world
        self._world_group = context.world.world_group
        self._optimizer = optimizer
        self._digests = digests
        self._step = step
        self._run = Path(context.config.output_dir or "")
        self._folder = snapshot_folder(self._run, step)
        self._own_folder = rank_folder(self._folder, self._world_group.rank)
        self._files = self._new_files()
        self._weights_digest: int | None = None
        self.failure: str | None = None  # why this rank could not write a snapshot

    @property
    def number(self) -> int:
        """The number of this rank's newest snapshot, or 0 if it has none."""
        return self._files.number

    @property
    def write_seconds(self) -> float | None:
        return self._files.write_seconds

    def load(self) -> tuple[dict[str, Any], dict[str, Record]] | None:
        """Put the gradient of the newest snapshot in the weights, and return its summary and its other records.

        Returns None if there is none. One that cannot be used is set aside.
        """
        self._files = self._new_files()
        if not self._world_group.broadcast_json(self._folder.exists()):
            return None
        numbers_by_rank = self._world_group.all_gather_json(manifest_numbers(self._own_folder))
        problem, loaded = None, None
        try:
            loaded = self._load_newest(numbers_by_rank)
        except UnusableSnapshot as error:
            problem = str(error)
        if problem := next(filter(None, self._world_group.all_gather_json(problem)), None):
            self.set_aside(problem)
            return None
        if loaded is None:  # the first one was still being written
            self.discard()
            return None
        with suppress(UserError):
            self._files.keep_only_newest()
        summary, records = loaded
        gradients = self._optimizer.gradients()
        for name, part in records.pop(_GRADIENT).parts.items():
            gradients[name].copy_(next(part.load(torch.device("cpu"))))
        return summary, records

    def begin_writing(self, state: StepState, summary: Mapping[str, Any]) -> None:
        """Start a snapshot, once every rank has finished its last. Returns when the step can go on."""
        if self._world.is_rank0:
            # A run that is killed goes on with the step after its last checkpoint, so that step keeps its snapshot.
            first_unsaved = max(saved_steps(self._run), default=0) + 1
            remove_snapshots(self._run, lambda step: step not in (first_unsaved, self._step))
        with suppress(UserError):
            self._files.keep_only_newest()
        gradients = self._optimizer.gradients()
        is_used = torch.stack([gradient.any() for gradient in gradients.values()]).tolist()
        parts = {}
        for (name, gradient), has_any in zip(gradients.items(), is_used, strict=True):
            if has_any:
                parts[name] = Part(Part.of(gradient).source, is_volatile=True)
        records = {**state.records_by_owner(), _GRADIENT: {_GRADIENT: Record(parts=parts)}}
        own = {"step": self._step, "run": self._digests["run"], "sizes": self._context.sizes.settings}
        self._files.begin_writing({**own, **summary, "belongs_to": self._belongs_to()}, records)
        self.wait_for_copies(only_volatile=not state.copies_at_once)

    def wait_for_copies(self, only_volatile: bool = False) -> None:
        while self._files.is_copying(_SECONDS_PER_WAIT, only_volatile):
            self._world.note_progress()

    def wait(self) -> None:
        """Wait until this rank's snapshot is durable, or has failed."""
        try:
            while self._files.is_writing(_SECONDS_PER_WAIT):
                self._note_progress()
        except UserError as error:
            self.failure = str(error)
            with suppress(UserError):
                self._files.keep_only_newest()

    def discard(self) -> None:
        if self._world.is_rank0:
            remove_snapshots(self._run, lambda step: step == self._step)
        self._start_anew()

    def set_aside(self, problem: str) -> None:
        """`problem` completes "The snapshot ..."."""
        if self._world.is_rank0:
            destination = set_aside(self._run, self._folder)
            self._context.monitor.warn(
                f"The snapshot {self._folder} {problem}. It is now {destination}, and step {self._step} starts again."
            )
        self._start_anew()

    def _start_anew(self) -> None:
        self._files = self._new_files()
        self._world_group.all_gather_json(None)  # no rank may write before rank 0 has cleared the folder

    def _new_files(self) -> SnapshotFiles:
        return SnapshotFiles(self._own_folder, self._world_group.size == 1, self._note_progress)

    def _note_progress(self) -> None:
        if self._world.watchdog:
            self._world.watchdog.note_progress(raises=False)

    def _load_newest(self, numbers_by_rank: list[list[int]]) -> tuple[dict[str, Any], dict[str, Record]] | None:
        """Load the newest snapshot that all ranks have published."""
        shared = set(numbers_by_rank[0]).intersection(*numbers_by_rank)
        own = numbers_by_rank[self._world_group.rank]
        if own:
            manifest = read_manifest(manifest_path(self._own_folder, max(shared or own)))
            if others := list(self._differences(manifest["summary"])):
                raise UnusableSnapshot(f"is from other {' and '.join(others)}")
        if shared:
            return self._files.load(max(shared))
        if max(own, default=0) > 1:
            raise UnusableSnapshot("is damaged: a rank's manifest is missing")
        return None

    def _belongs_to(self) -> dict[str, Any]:
        """Return what must be the same for a snapshot to be of use, by the word that a message has for it."""
        sizes = self._context.sizes
        if self._weights_digest is None:
            trained = [checksum(weight) for weight in self._optimizer.weights()]
            second = [weight for model in self._context.second_models for weight in model.parameters()]
            frozen = [self._digests["frozen_weights"], *(checksum(local_tensor(weight)) for weight in second)]
            self._weights_digest = digest(frozen, trained, self._optimizer.loss_scale)
        return {
            "ranks": [self._world_group.size, self._world.layout.settings, sizes.on_gpu],
            "sizes": [sizes.chunk_size, sizes.page_size],
            "weights": [self._step, self._weights_digest],
            "data": self._digests["data"],
            "settings": self._digests["settings"],
        }

    def _differences(self, summary: Mapping[str, Any]) -> Iterator[str]:
        # A row that was read as a span would not be known again in a batch, and would count twice.
        has_longer_batches = self._context.sizes.replay_tokens > summary["sizes"]["replay_tokens"]
        for name, value in self._belongs_to().items():
            if summary["belongs_to"][name] != value or (name == "sizes" and has_longer_batches):
                yield name
                if name == "ranks":  # which have other sizes, and other shards of the weights
                    return
