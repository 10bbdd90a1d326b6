"""Putting together the parts of a run whose model is loaded and whose folder is open."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from longstraw.config.runs import is_run
from longstraw.errors import UserError
from longstraw.models.saving import SavesModel
from longstraw.objectives.grpo.judge import Judge
from longstraw.objectives.grpo.objective import Grpo
from longstraw.objectives.policy import Policy
from longstraw.objectives.supervised.table import SUPERVISED
from longstraw.plan.budget import Sizing
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.train.batches import Batches
from longstraw.train.checkpoints import Checkpoints
from longstraw.train.examiners import examiner_of
from longstraw.train.handover import policy_record
from longstraw.train.heartbeat import Heartbeat
from longstraw.train.held_out import HeldOut
from longstraw.train.inputs import Inputs, RewardInputs
from longstraw.train.journal import StepJournal
from longstraw.train.learner import Learner
from longstraw.train.loop import Loop
from longstraw.train.optimizer import Optimizer
from longstraw.train.random_state import keeping_random_state
from longstraw.train.recorder import Recorder
from longstraw.train.run_folder import RunFolder
from longstraw.train.stopping import Stopper
from longstraw.train.tracking.tracking import Tracking


@contextmanager
def assembled(
    policy: Policy,
    guard: Guard,
    sizing: Sizing,
    inputs: Inputs,
    optimizer: Optimizer,
    saver: SavesModel,
    folder: RunFolder,
    terminal: Terminal,
    stopper: Stopper,
) -> Iterator[Loop]:
    with ExitStack() as parts:
        first_step = folder.earlier.step + 1 if folder.earlier else 0
        with keeping_random_state(terminal.device):
            tracking = parts.enter_context(Tracking(policy.config, folder.record["id"], first_step, terminal.warn))
        heartbeat = Heartbeat(folder.path, terminal, sizing.budget_bytes, policy.config.num_steps or 0)
        parts.enter_context(heartbeat)
        journal = StepJournal(folder.path, terminal.device, terminal.warn)
        judge = Judge(policy, inputs.data.scorer, journal) if isinstance(inputs, RewardInputs) else None
        learner = begin(policy, optimizer, guard, judge)
        if learner.saves_together:  # so a signal must wait for a moment at which all ranks can stop
            policy.world.shield, policy.world.rounds.interruption = stopper.deferred, stopper.pending
        checkpoints = parts.enter_context(closing(Checkpoints(learner, saver, folder, journal, terminal, stopper)))
        held_out = HeldOut(learner, examiner_of(learner, inputs, folder), inputs, folder, terminal, tracking)
        recorder = Recorder(learner, sizing, folder, terminal, tracking, heartbeat)
        batches = parts.enter_context(closing(Batches(policy.config, inputs.train)))
        yield Loop(learner, inputs, batches, journal, checkpoints, held_out, recorder, stopper)


def begin(policy: Policy, optimizer: Optimizer, guard: Guard, judge: Judge | None) -> Learner:
    """On every rank. The objective's reference is the model as it is now, before any checkpoint loads."""
    world, folder = policy.world, Path(policy.config.output_dir or "")
    with world.order("begin", policy_record(policy) if world.is_leader else None, is_timed=False):
        if optimizer.shards and not all(sees := world.everyone.each(is_run(folder))):
            raise UserError(
                f"Rank {sees.index(False)} cannot see {folder}, and has trained weights of its own to save there. "
                "Choose an output_dir that all machines share."
            )
        optimizer.align()
        kind = SUPERVISED.get(policy.config.objective)
        return Learner(policy, kind(policy) if kind else Grpo(policy, judge), optimizer, guard)
