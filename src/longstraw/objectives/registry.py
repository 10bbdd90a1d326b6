"""The objective table: one row for each value of the setting `objective`.

A row holds all that differs between objectives, so no other code asks which one is running. To add an objective, write
its class and add a row. Rows name their classes as `module:name`, and import them on first use, because settings are
checked before torch is imported.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longstraw.config.settings import LongStrawConfig
    from longstraw.evaluate.evaluator import Evaluator
    from longstraw.evaluate.export.writers import ModelWriter
    from longstraw.objectives.inputs import Inputs
    from longstraw.objectives.interface import Objective
    from longstraw.objectives.model_specs.base import ModelSpec
    from longstraw.plan.objectives.base import ObjectivePlanning


@dataclass(frozen=True)
class ModelKind:
    """A kind of model that objectives train."""

    finder: str  # a function from the settings and the caller's model, if any, to its `ModelSpec`
    exporter: str  # a `ModelWriter`
    uses_engine: bool  # or else the stock model runs on whole rows, and each rank has rows of its own
    from_transformers: bool  # it is one transformers model, with one config and one tokenizer

    def find_spec(self, config: "LongStrawConfig", model: Any) -> "ModelSpec":
        """Locate the model without loading its weights. `model` is the caller's own, or None."""
        return resolve_name(self.finder)(config, model)

    @property
    def write_export(self) -> "ModelWriter":
        return resolve_name(self.exporter)


CAUSAL_LM = ModelKind(
    finder="longstraw.objectives.model_specs.causal:find_causal_lm",
    exporter="longstraw.evaluate.export.writers:write_causal_lm",
    uses_engine=True,
    from_transformers=True,
)
ENCODER = ModelKind(
    finder="longstraw.objectives.model_specs.probed:find_encoder",
    exporter="longstraw.evaluate.export.writers:write_stock_model",
    uses_engine=False,
    from_transformers=True,
)
DENOISER = ModelKind(
    finder="longstraw.objectives.model_specs.probed:find_denoiser",
    exporter="longstraw.evaluate.export.writers:write_stock_model",
    uses_engine=False,
    from_transformers=False,
)


@dataclass(frozen=True)
class ObjectiveSpec:
    """One row of the table."""

    objective: str  # an `Objective`, which turns a step's examples into a gradient
    inputs: str  # an `Inputs`, which reads and checks the data
    evaluator: str  # an `Evaluator`, which scores held-out data
    planning: str | None  # an `ObjectivePlanning`, or None if memory is measured and not planned
    model: ModelKind
    scopes: frozenset[str]  # the scopes of the settings that it uses, beside those that all objectives use
    samples_responses: bool = False  # its rows are prompts, so the context must leave room for a response
    trains_all_weights: bool = False  # unless `lora_rank` is set
    on_episodes: str | None = None  # the `Objective` for a run that has episodes

    @property
    def objective_class(self) -> "type[Objective]":
        return resolve_name(self.objective)

    def objective_for(self, config: "LongStrawConfig") -> "type[Objective]":
        return resolve_name(self.on_episodes) if self.on_episodes and config.runs_episodes else self.objective_class

    @property
    def inputs_class(self) -> "type[Inputs]":
        return resolve_name(self.inputs)

    @property
    def evaluator_class(self) -> "type[Evaluator]":
        return resolve_name(self.evaluator)

    @property
    def planning_class(self) -> "type[ObjectivePlanning]":
        assert self.planning is not None, "The planner was asked about an objective whose memory is measured."
        return resolve_name(self.planning)


OBJECTIVES = {
    "grpo": ObjectiveSpec(
        objective="longstraw.objectives.grpo.objective:Grpo",
        inputs="longstraw.objectives.grpo.inputs:RewardInputs",
        evaluator="longstraw.evaluate.by_reward:RewardEvaluator",
        planning="longstraw.plan.objectives.groups:GroupPlanning",
        model=CAUSAL_LM,
        scopes=frozenset({"rollouts", "chat", "whole_rows", "engine", "language_model"}),
        samples_responses=True,
        on_episodes="longstraw.objectives.grpo.episodes:EpisodeGrpo",
    ),
    "sft": ObjectiveSpec(
        objective="longstraw.objectives.supervised.sft:Sft",
        inputs="longstraw.objectives.supervised.inputs:SupervisedInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning="longstraw.plan.objectives.rows:SftPlanning",
        model=CAUSAL_LM,
        scopes=frozenset({"completions", "chat", "whole_rows", "engine", "language_model", "next_token", "samples"}),
    ),
    "pretrain": ObjectiveSpec(
        objective="longstraw.objectives.supervised.pretrain:Pretrain",
        inputs="longstraw.objectives.supervised.inputs:SupervisedInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning="longstraw.plan.objectives.rows:PretrainPlanning",
        model=CAUSAL_LM,
        scopes=frozenset({"corpus", "text", "engine", "language_model", "next_token", "samples"}),
        trains_all_weights=True,
    ),
    "mlm": ObjectiveSpec(
        objective="longstraw.objectives.supervised.mlm:Mlm",
        inputs="longstraw.objectives.supervised.inputs:SupervisedInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning=None,
        model=ENCODER,
        scopes=frozenset({"masking", "corpus", "text", "language_model", "samples"}),
        trains_all_weights=True,
    ),
    "diffusion": ObjectiveSpec(
        objective="longstraw.objectives.supervised.diffusion:Diffusion",
        inputs="longstraw.objectives.supervised.inputs:SupervisedInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning=None,
        model=DENOISER,
        scopes=frozenset({"images", "text", "whole_rows", "samples"}),
        trains_all_weights=True,
    ),
}

DEFAULT_OBJECTIVE = "grpo"
# The objective under which any causal LM answers prompts and is scored by a reward, whatever it was trained with.
ANSWERING_OBJECTIVE = "grpo"
