"""Every rank but the leader: it does as it is told until the run ends. The leader starts this as a program."""

import json
import logging
import os
import sys
import traceback
from contextlib import closing, suppress
from typing import Any

from transformers import set_seed

from longstraw.budget.guard import Guard
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import RankFailure, Stopped, UserError, exit_code
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.monitor.interface import QuietMonitor
from longstraw.objectives.model_specs.base import Workload, find_model_spec
from longstraw.parallel.launch.local_workers import exit_with_parent
from longstraw.parallel.launch.rendezvous import Rendezvous
from longstraw.parallel.scheduler import Abandoned
from longstraw.parallel.world import World
from longstraw.state.gauges import HOST, peak_bytes
from longstraw.train.optimizer import Optimizer
from longstraw.train.setup.assembly import begin
from longstraw.train.setup.model_setup import LESS_MEMORY, LoadedModel
from longstraw.train.stopping import Stopper
from longstraw.train.workers.handover import context_from_record, import_model


def follow(world: World, held: LoadedModel, stopper: Stopper) -> Any:
    """Returns what the leader says of the finished run. A signal is the leader's to act on."""
    assert world.watchdog is not None
    stopper.defer_from_now()
    stopper.on_signal, earlier_peak, monitor = (
        world.watchdog.forward_signal,
        peak_bytes(HOST),
        QuietMonitor(world.note_progress),
    )
    _, (settings, loan, asked) = world.next_command()
    with explaining_memory(LESS_MEMORY):
        with world.command("load", is_timed=False):
            config = LongStrawConfig(**settings)
            set_seed(config.seed)
            bound_kernel_caches()
            held.model = import_model(loan) if loan else held.model
            model_spec, workload = find_model_spec(config, held.model), Workload(**asked)
            config, sizing, _ = held.ready(config, model_spec, model_spec.size(config, held.model, workload), world)
            _, sizing = held.probe(config, model_spec, sizing, workload, world)
        _, (record,) = world.next_command()
        guard = Guard(monitor, sizing, held.model.device, earlier_peak)
        context = context_from_record(record, held.model, guard, world)
        with closing(
            Optimizer(held.model, context.config.optimizer, held.master_weights, world.world_group)
        ) as optimizer:
            learner = begin(context, optimizer, guard)
            learner.warnings = monitor.warnings
            evaluator = config.objective_spec.evaluator_class(context, guard, learner.objective)
            try:
                return serve(world, learner, evaluator.handlers)
            finally:
                learner.objective.release()


def serve(world: World, learner: Any, handlers: dict[str, Any]) -> Any:
    while True:
        name, arguments = world.next_command()
        if name == "finish":
            return arguments
        with suppress(Abandoned):
            (handlers.get(name) or getattr(learner, name))(*arguments)


def _main(parent: int, settings: dict[str, Any]) -> int:
    """The leader reports what went wrong. Only the stack of a crash is this rank's to show."""
    exit_with_parent(parent)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        with Stopper() as stopper, Rendezvous(LongStrawConfig(**settings), stopper, parent) as rendezvous:
            try:
                follow(rendezvous.world, LoadedModel(None, {}), stopper)
            except Exception as error:
                if not isinstance(error, UserError | RankFailure):
                    traceback.print_exc()
                raise
    except (Exception, Stopped) as error:
        return exit_code(error)
    return 0


if __name__ == "__main__":
    code = _main(int(sys.argv[1]), json.loads(sys.argv[2]))
    sys.stderr.flush()
    os._exit(code)
