"""Rank 0's side of loading the model: choosing the sizes, starting the workers, and sending them the command."""

from dataclasses import asdict
from typing import Any

from longstraw.models.load.locating import KEPT_BASE
from longstraw.models.save.saving import save_base
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import Inputs
from longstraw.parallel.launch.rendezvous import Rendezvous
from longstraw.plan.budget import Sizing
from longstraw.train.run_folder import RunFolder
from longstraw.train.setup.rank import LoadResult, RankSetup
from longstraw.train.setup.resuming import PreviousRun
from longstraw.train.workers import worker
from longstraw.train.workers.handover import explicit_settings, export_model


def choose_sizes(inputs: Inputs, model: Any, previous: PreviousRun | None, terminal: Terminal) -> Sizing:
    """Choose the sizes before any weights load, and raise if the run cannot fit. A resumed run keeps its own."""
    config, model_spec = inputs.config, inputs.model_spec
    previous_sizes = previous.last_sizes(config) if previous else {}
    sizing = model_spec.size(config.updated(previous_sizes), model, inputs.workload)
    if previous_sizes and not model_spec.fits(sizing):
        terminal.warn("The run's sizes do not fit here, so they are chosen anew. That changes it by rounding.")
        sizing = model_spec.size(config.updated(dict.fromkeys(previous_sizes, "auto")), model, inputs.workload)
    model_spec.require_room(sizing, terminal.warn)
    return sizing


def load_on_all_ranks(
    setup: RankSetup, inputs: Inputs, sizing: Sizing, rendezvous: Rendezvous, terminal: Terminal
) -> LoadResult:
    """Start any workers that no launcher has started, and have every rank load the model."""
    config, workload = sizing.config, inputs.workload
    started_workers = rendezvous.start_workers(config.parallel, worker.__name__)
    # Under a launcher every rank has run the user's script, so each has the user's model already.
    model_to_send = setup.loaded.model if started_workers else None
    with (
        export_model(model_to_send, config) as exported,
        rendezvous.world.command("load", explicit_settings(config), exported, asdict(workload), is_timed=False),
    ):
        result = setup.load_model(config, inputs.model_spec, sizing, workload, inputs, terminal.say)

    requested_rows, rows = result.config.replay_batch_size, result.sizing.sizes.replay_batch_size
    if requested_rows not in ("auto", rows):
        terminal.warn(f"replay_batch_size is {rows:,}, as {requested_rows:,} rows do not fit here.")
    return result


def keep_base_model(model: Any, folder: RunFolder) -> None:
    """Save the model under an adapter in the run's folder, and have the adapter name that copy as its base."""
    if not (folder.path / KEPT_BASE).exists():
        folder.publish(KEPT_BASE, lambda path: save_base(path, model))
    model.active_peft_config.base_model_name_or_path = str(folder.path / KEPT_BASE)
