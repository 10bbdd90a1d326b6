"""The spec of a causal LM, which the engine runs and the planner sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from longstraw.budget.fitting import fit_job, memory_warnings, refit, require_room
from longstraw.budget.probing import most_rows
from longstraw.config.settings import LongStrawConfig
from longstraw.engine.decode.sampling import end_tokens
from longstraw.engine.verify.admission import attach_on_all_ranks
from longstraw.models.load.opening import Say, open_model
from longstraw.models.load.prepare import load_master_weights, prepare_model
from longstraw.models.load.source import ModelSource, find_source, skeleton
from longstraw.models.save.saving import Saver, SavesModel
from longstraw.objectives.model_specs.base import DryRun, Workload, most_rows_per_rank, with_batch_size
from longstraw.objectives.supervised.balancing import balancing_weight
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.world import World
from longstraw.plan.budget import PlannedSizing


@dataclass(frozen=True)
class CausalLMSpec:
    source: ModelSource

    def size(self, config: LongStrawConfig, model: Any, workload: Workload) -> PlannedSizing:
        lengths = workload.recurring_tokens, workload.response_tokens, workload.teacher_extra_tokens
        return fit_job(config, self.source, model, workload.longest, workload.trains, *lengths)

    def fits(self, sizing: PlannedSizing) -> bool:
        return not sizing.excess_bytes

    def require_room(self, sizing: PlannedSizing, warn: Callable[[str], None]) -> None:
        require_room(sizing)
        for warning in memory_warnings(sizing):
            warn(warning)

    def open(self, config: LongStrawConfig, say: Say) -> tuple[Any, LongStrawConfig]:
        return open_model(config, self.source, say), config

    def prepare(self, config: LongStrawConfig, model: Any, world: World, say: Say) -> tuple[Any, LongStrawConfig]:
        return prepare_model(config, self.source, model, say, world)

    def master_weights(self, config: LongStrawConfig, model: Any, world: World) -> dict[str, Tensor]:
        return load_master_weights(config, self.source, model, world)

    def resize(self, sizing: PlannedSizing, model: Any, world_group: RankGroup) -> PlannedSizing:
        return refit(sizing, attach_on_all_ranks(model, world_group).plan, world_group)

    def needs_probe(self, config: LongStrawConfig) -> bool:
        return config.finds_batch_size

    def probe(
        self, sizing: PlannedSizing, dry_run: DryRun, workload: Workload, device: torch.device, world: World
    ) -> PlannedSizing:
        def run_in_one_graph(rows: int) -> None:
            dry_run(replace(sizing.sizes, replay_batch_size=rows, replay_tokens=rows * workload.longest), rows)

        def planned_with(config: LongStrawConfig) -> PlannedSizing:
            return PlannedSizing(replace(sizing.job, config=config), sizing.machine)

        rows = 1  # a row that needs more than one graph runs alone
        if workload.longest <= planned_with(sizing.config.updated({"chunk_size": "auto"})).sizes.replay_tokens:
            most = most_rows_per_rank(sizing.config, workload, world)
            rows, _ = most_rows(run_in_one_graph, most, sizing.usable_bytes, device, world.world_group)
        return planned_with(with_batch_size(sizing.config, rows, workload, world))

    def saver(self, previous: SavesModel | None) -> Saver:
        saver = previous if isinstance(previous, Saver) else Saver()
        return saver.after_loading(self.source)

    def end_tokens(self, model: Any, tokenizer: Any) -> tuple[int, ...]:
        return end_tokens(model, tokenizer)

    def needs_base(self, model: Any) -> bool:
        return bool(self.source.foreign or self.source.is_random) and isinstance(model, PeftModel)


def find_causal_lm(config: LongStrawConfig, model: Any) -> CausalLMSpec:
    source = find_source(config, model)
    if config.balancing_weight:
        balancing_weight(skeleton(source.config), config)  # raises if the model has no balancing loss
    return CausalLMSpec(source)
