"""Putting together the parts of a run whose model is loaded and whose folder is open."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from longstraw.budget.guard import Guard
from longstraw.config.runs import is_run
from longstraw.context import RunContext
from longstraw.errors import UserError
from longstraw.models.save.saving import SavesModel
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import Inputs
from longstraw.plan.budget import Sizing
from longstraw.train.batches import Batches
from longstraw.train.checkpoint.journal import StepJournal
from longstraw.train.checkpoint.random_state import keeping_random_state
from longstraw.train.checkpoint.writer import Checkpoints
from longstraw.train.held_out import HeldOut
from longstraw.train.learner import Learner
from longstraw.train.logging.heartbeat import Heartbeat
from longstraw.train.logging.recorder import Recorder
from longstraw.train.logging.tracking import Tracking
from longstraw.train.loop import Loop
from longstraw.train.optimizer import Optimizer
from longstraw.train.run_folder import RunFolder
from longstraw.train.stopping import Stopper
from longstraw.train.workers.handover import context_record


@contextmanager
def assembled(
    context: RunContext,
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
            tracking = parts.enter_context(Tracking(context.config, folder.record["id"], first_step, terminal.warn))
        heartbeat = Heartbeat(folder.path, terminal, sizing.budget_bytes, context.config.num_steps or 0)
        parts.enter_context(heartbeat)
        journal = StepJournal(folder.path, terminal.device, terminal.warn)
        learner = begin(context, optimizer, guard, inputs, journal)
        if learner.saves_together:  # so a signal must wait for a moment at which all ranks can stop
            context.world.defer_signals()
        checkpoints = parts.enter_context(closing(Checkpoints(learner, saver, folder, journal, terminal, stopper)))
        evaluator = context.config.objective_spec.evaluator_class(context, guard, learner.objective, inputs.scorer)
        held_out = HeldOut(learner, evaluator, inputs, folder, terminal, tracking)
        recorder = Recorder(learner, sizing, folder, terminal, tracking, heartbeat)
        batches = parts.enter_context(closing(Batches(context.config, inputs.train)))
        yield Loop(learner, inputs, batches, journal, checkpoints, held_out, recorder, stopper)


def begin(
    context: RunContext,
    optimizer: Optimizer,
    guard: Guard,
    inputs: Inputs | None = None,
    journal: StepJournal | None = None,
) -> Learner:
    """On every rank. The objective's reference is the model as it is now, before any checkpoint loads."""
    world, folder = context.world, Path(context.config.output_dir or "")
    with world.command("begin", context_record(context) if world.is_rank0 else None, is_timed=False):
        if optimizer.shards and not all(sees := world.world_group.all_gather_json(is_run(folder))):
            raise UserError(
                f"Rank {sees.index(False)} cannot see {folder}, and has trained weights of its own to save there. "
                "Choose an output_dir that all machines share."
            )
        optimizer.broadcast_from_rank0()
        objective = context.config.objective_spec.objective_class(context, inputs, journal)
        return Learner(context, objective, optimizer, guard)
