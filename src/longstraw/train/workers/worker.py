"""A worker: a rank that runs rank 0's commands until the run ends.

Under a launcher, `LongStrawTrainer.train` calls `run_worker`. Otherwise rank 0 starts this module as a program.
"""

import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import RankFailure, Stopped, UserError, exit_code
from longstraw.models.devices import explaining_memory
from longstraw.monitor.interface import QuietMonitor
from longstraw.monitor.streams import dropping_unread_output
from longstraw.objectives.model_specs.base import Workload, find_model_spec
from longstraw.parallel.launch.local_workers import exit_with_parent
from longstraw.parallel.launch.rendezvous import Rendezvous
from longstraw.parallel.scheduler import Abandoned
from longstraw.parallel.world import World
from longstraw.train.result import TrainResult, result_from_message
from longstraw.train.setup.model_setup import LoadedModel
from longstraw.train.setup.rank import OUT_OF_MEMORY_ADVICE, RankSetup
from longstraw.train.stopping import Stopper
from longstraw.train.workers.handover import RunSpec, import_model


def run_worker(loaded: LoadedModel, rendezvous: Rendezvous, stopper: Stopper) -> TrainResult:
    """Take part in one run, and return its result.

    Rank 0 sends the commands "load" and "start", then any number of those that have handlers, and at last "finish".
    """
    world = rendezvous.world
    stopper.defer_from_now()  # the watchdog passes a signal on to rank 0, which ends the run
    monitor = QuietMonitor(world.note_progress)
    setup = RankSetup(loaded, rendezvous, monitor, unsent_warnings=monitor.warnings)

    with explaining_memory(OUT_OF_MEMORY_ADVICE):
        _, (settings, exported_model, workload_fields) = world.next_command()
        with world.command("load", is_timed=False):
            config = LongStrawConfig(**settings)
            workload = Workload(**workload_fields)
            setup.seed(config)
            if exported_model:
                loaded.model = import_model(exported_model)
            model_spec = find_model_spec(config, loaded.model)
            sizing = model_spec.size(config, loaded.model, workload)
            sizing = setup.load_model(config, model_spec, sizing, workload).sizing

        _, (spec_message,) = world.next_command()
        spec = RunSpec.from_message(spec_message)
        with closing(setup.create_optimizer(spec.config)) as optimizer:
            learner, evaluator = setup.start(spec, sizing, optimizer)
            try:
                return serve(world, learner.handlers | evaluator.handlers)
            finally:
                learner.objective.release()


def serve(world: World, handlers: Mapping[str, Callable[..., Any]]) -> TrainResult:
    """Call the handler of each command from rank 0, until it sends the run's result."""
    while True:
        name, arguments = world.next_command()
        if name == "finish":
            return result_from_message(*arguments)
        with suppress(Abandoned):  # rank 0 gave up the command, but the ranks are in sync and it may still save
            handlers[name](*arguments)


def _main(parent: int, settings: dict[str, Any]) -> int:
    """Run as a worker of the process `parent`, and return the exit code."""
    exit_with_parent(parent)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        with Stopper() as stopper, Rendezvous(LongStrawConfig(**settings).parallel, stopper, parent) as rendezvous:
            try:
                run_worker(LoadedModel(), rendezvous, stopper)
            except Exception as error:
                # Rank 0 reports what went wrong, but only this rank has the stack of a crash.
                if not isinstance(error, UserError | RankFailure):
                    traceback.print_exc()
                raise
    except (Exception, Stopped) as error:
        return exit_code(error)
    return 0


if __name__ == "__main__":
    with dropping_unread_output():  # it also flushes, which `_exit` does not
        code = _main(int(sys.argv[1]), json.loads(sys.argv[2]))
    os._exit(code)
