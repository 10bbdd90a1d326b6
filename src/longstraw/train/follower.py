"""Every rank but the leader: it does as it is told until the run ends. The leader starts this as a program."""

import json
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from transformers import set_seed

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import RankFailure, Stopped, UserError, exit_code
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.objectives.interface import QuietMonitor
from longstraw.parallel.children import leave_with
from longstraw.parallel.crew import Crew
from longstraw.parallel.rounds import Abandoned
from longstraw.parallel.world import World
from longstraw.runtime.answering import Answerer
from longstraw.runtime.assessing import Assessor
from longstraw.runtime.blueprints import Demand, find_blueprint
from longstraw.runtime.guard import Guard
from longstraw.state.gauges import HOST, peak_bytes
from longstraw.train.assembly import begin
from longstraw.train.handover import borrowed, policy_of_record
from longstraw.train.optimizer import Optimizer
from longstraw.train.readying import LESS_MEMORY, Held
from longstraw.train.stopping import Stopper


def follow(world: World, held: Held, stopper: Stopper) -> Any:
    """Returns what the leader says of the finished run. A signal is the leader's to act on."""
    assert world.watch is not None
    stopper.defer_from_now()
    stopper.on_signal, earlier_peak, monitor = world.watch.pass_on, peak_bytes(HOST), QuietMonitor(world.note_progress)
    _, (settings, loan, asked) = world.next_order()
    with explaining_memory(LESS_MEMORY):
        with world.order("load", is_timed=False):
            config = LongStrawConfig(**settings)
            set_seed(config.seed)
            bound_kernel_caches()
            held.model = borrowed(loan) if loan else held.model
            blueprint, demand = find_blueprint(config, held.model), Demand(**asked)
            config, sizing, _ = held.ready(config, blueprint, blueprint.size(config, held.model, demand), world)
            _, sizing = held.probe(config, blueprint, sizing, demand, world)
        _, (record,) = world.next_order()
        guard = Guard(monitor, sizing, held.model.device, earlier_peak)
        policy = policy_of_record(record, held.model, guard, world)
        with closing(Optimizer(held.model, policy.config, held.unrounded, world.everyone)) as optimizer:
            learner = begin(policy, optimizer, guard, None)
            learner.warnings = monitor.warnings
            try:
                return _obey(world, (learner, Answerer(policy, guard), Assessor(learner.objective, guard)))  # type: ignore[arg-type]
            finally:
                learner.objective.release()


def _obey(world: World, servants: Sequence[Any]) -> Any:
    while True:
        name, arguments = world.next_order()
        if name == "finish":
            return arguments
        with suppress(Abandoned):
            next(getattr(servant, name) for servant in servants if hasattr(servant, name))(*arguments)


def _main(parent: int, settings: dict[str, Any]) -> int:
    """The leader reports what went wrong. Only the stack of a crash is this rank's to show."""
    leave_with(parent)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        with Stopper() as stopper, Crew(LongStrawConfig(**settings)) as crew:
            crew.outlast_no_leader(parent)
            try:
                follow(crew.world, Held(None, {}), stopper)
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
