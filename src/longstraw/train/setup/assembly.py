"""Building the training loop on rank 0, once the model is loaded and the run's folder is open."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import Inputs
from longstraw.plan.budget import Sizing
from longstraw.train.callbacks import Callbacks
from longstraw.train.checkpoint.journal import StepJournal
from longstraw.train.checkpoint.random_state import keeping_random_state
from longstraw.train.checkpoint.snapshots import SnapshotLog
from longstraw.train.checkpoint.writer import Checkpoints
from longstraw.train.evaluation import PeriodicEvaluation
from longstraw.train.logging.heartbeat import Heartbeat
from longstraw.train.logging.recorder import Recorder
from longstraw.train.logging.tracking import Tracking
from longstraw.train.loop import Loop
from longstraw.train.optimizer import Optimizer
from longstraw.train.run_folder import RunFolder
from longstraw.train.setup.rank import RankSetup
from longstraw.train.stopping import Stopper
from longstraw.train.workers.handover import RunSpec


@contextmanager
def build_loop(
    setup: RankSetup,
    spec: RunSpec,
    sizing: Sizing,
    optimizer: Optimizer,
    inputs: Inputs,
    callbacks: Callbacks,
    folder: RunFolder,
    terminal: Terminal,
    stopper: Stopper,
) -> Iterator[Loop]:
    """Yield the loop, and afterwards stop the threads of its parts."""
    config, device, saver = spec.config, setup.loaded.model.device, setup.loaded.saver
    assert saver is not None
    with ExitStack() as stack:
        first_step = folder.previous_run.step + 1 if folder.previous_run else 0
        with keeping_random_state(device):  # a tracker may draw random numbers as it starts
            tracking = stack.enter_context(Tracking(config, folder.record.run_id, first_step, terminal.warn))
        heartbeat = stack.enter_context(Heartbeat(folder.path, terminal, sizing.budget_bytes, config.num_steps or 0))
        journal = StepJournal(folder.path, device, terminal.warn)

        learner, evaluator = setup.start(
            spec, sizing, optimizer, inputs, journal, SnapshotLog(folder.record.ledger, terminal.say)
        )
        stack.enter_context(closing(learner.objective))
        if learner.has_shards:  # a save needs all ranks, so a signal must wait until all can stop in sync
            setup.world.defer_signals()

        checkpoints = Checkpoints(config.checkpoint, learner, saver, folder, journal, terminal, stopper)
        stack.callback(checkpoints.close)
        evaluation = PeriodicEvaluation(learner, evaluator, inputs, folder, terminal, tracking)
        recorder = Recorder(learner, sizing, folder, terminal, tracking, heartbeat)
        yield Loop(
            learner=learner,
            inputs=inputs,
            journal=journal,
            checkpoints=checkpoints,
            evaluation=evaluation,
            recorder=recorder,
            callbacks=callbacks,
            folder=folder,
            terminal=terminal,
            stopper=stopper,
        )
