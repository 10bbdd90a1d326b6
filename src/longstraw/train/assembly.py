"""Putting together the parts of a run whose model is loaded and whose folder is open."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from longstraw.models.saving import Saver
from longstraw.objectives.grpo.objective import Grpo
from longstraw.objectives.policy import Policy
from longstraw.plan.budget import Fit
from longstraw.runtime.answering import Answerer
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.train.checkpoints import Checkpoints
from longstraw.train.heartbeat import Heartbeat
from longstraw.train.held_out import HeldOut
from longstraw.train.inputs import Inputs
from longstraw.train.journal import StepJournal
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
    fit: Fit,
    inputs: Inputs,
    optimizer: Optimizer,
    saver: Saver,
    folder: RunFolder,
    terminal: Terminal,
    stopper: Stopper,
) -> Iterator[Loop]:
    with ExitStack() as parts:
        first_step = folder.earlier.step + 1 if folder.earlier else 0
        with keeping_random_state(terminal.device):
            tracking = parts.enter_context(Tracking(policy.config, folder.record["id"], first_step, terminal.warn))
        heartbeat = Heartbeat(folder.path, terminal, fit.budget_bytes, policy.config.num_steps or 0)
        parts.enter_context(heartbeat)
        journal = StepJournal(folder.path, terminal.device, terminal.warn)
        checkpoints = parts.enter_context(
            closing(Checkpoints(policy, optimizer, saver, folder, journal, terminal, stopper))
        )
        objective = Grpo(policy, inputs.data.scorer, journal)  # its reference is the model before any checkpoint loads
        held_out = HeldOut(Answerer(policy, guard, objective.release), inputs, folder, terminal, tracking)
        recorder = Recorder(policy, fit.job, guard, folder, terminal, tracking, heartbeat)
        yield Loop(policy, objective, inputs, optimizer, guard, journal, checkpoints, held_out, recorder, stopper)
