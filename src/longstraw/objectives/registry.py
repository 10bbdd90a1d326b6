"""The objective table: one row for each value of the setting `objective`.

A row holds all that differs between objectives, so no other code asks which one is running. To add an objective, write
its class and add a row. Rows name their classes as `module:name`, and import them on first use, because settings are
checked before torch is imported.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, get_args

from longstraw.config.fields import LossName, PreferenceLossName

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
    defaults: Mapping[str, Any] = field(default_factory=dict)  # those that differ from the table of settings
    loss_types: tuple[str, ...] = ()
    least_generations: int = 1
    scores_against_reference: bool = False  # its held-out loss means nothing without the model that it began from
    trl_config: str | None = None  # the name of TRL's class of settings for it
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


_OF_CHAT_MODELS = frozenset({"chat", "whole_rows", "engine", "language_model"})

OBJECTIVES = {
    "grpo": ObjectiveSpec(
        objective="longstraw.objectives.grpo.objective:Grpo",
        inputs="longstraw.objectives.grpo.inputs:RewardInputs",
        evaluator="longstraw.evaluate.by_reward:RewardEvaluator",
        planning="longstraw.plan.objectives.groups:GroupPlanning",
        model=CAUSAL_LM,
        scopes=_OF_CHAT_MODELS | {"rollouts", "prompts", "shared_prompt", "reference"},
        samples_responses=True,
        loss_types=get_args(LossName),
        least_generations=2,
        trl_config="GRPOConfig",
        on_episodes="longstraw.objectives.grpo.episodes:EpisodeGrpo",
    ),
    "sft": ObjectiveSpec(
        objective="longstraw.objectives.supervised.sft:Sft",
        inputs="longstraw.objectives.supervised.inputs:SupervisedInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning="longstraw.plan.objectives.rows:SftPlanning",
        model=CAUSAL_LM,
        scopes=_OF_CHAT_MODELS | {"completions", "given_responses", "text", "next_token", "samples"},
        trl_config="SFTConfig",
    ),
    "dpo": ObjectiveSpec(
        objective="longstraw.objectives.dpo.objective:Dpo",
        inputs="longstraw.objectives.dpo.inputs:DpoInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning="longstraw.plan.objectives.pairs:PairPlanning",
        model=CAUSAL_LM,
        scopes=_OF_CHAT_MODELS | {"given_responses", "shared_prompt", "reference", "samples"},
        defaults={"beta": 0.1, "loss_type": "sigmoid", "reference_adapter": True},
        loss_types=get_args(PreferenceLossName),
        scores_against_reference=True,
        trl_config="DPOConfig",
    ),
    "distill": ObjectiveSpec(
        objective="longstraw.objectives.distill.objective:Distill",
        inputs="longstraw.objectives.distill.inputs:DistillInputs",
        evaluator="longstraw.evaluate.by_loss:MeanLossEvaluator",
        planning="longstraw.plan.objectives.distilling:DistillPlanning",
        model=CAUSAL_LM,
        scopes=_OF_CHAT_MODELS | {"prompts", "shared_prompt", "teacher"},
        samples_responses=True,
        defaults={"beta": 1.0, "num_generations": 1},
    ),
    "pretrain": ObjectiveSpec(
        objective="longstraw.objectives.supervised.pretrain:Pretrain",
        inputs="longstraw.objectives.supervised.inputs:SupervisedInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning="longstraw.plan.objectives.rows:PretrainPlanning",
        model=CAUSAL_LM,
        scopes=frozenset({"corpus", "text", "engine", "language_model", "next_token", "samples"}),
        defaults={"lora_rank": 0},
    ),
    "mlm": ObjectiveSpec(
        objective="longstraw.objectives.supervised.mlm:Mlm",
        inputs="longstraw.objectives.supervised.inputs:SupervisedInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning=None,
        model=ENCODER,
        scopes=frozenset({"masking", "corpus", "text", "language_model", "samples"}),
        defaults={"lora_rank": 0},
    ),
    "diffusion": ObjectiveSpec(
        objective="longstraw.objectives.supervised.diffusion:Diffusion",
        inputs="longstraw.objectives.supervised.inputs:SupervisedInputs",
        evaluator="longstraw.evaluate.by_loss:LossEvaluator",
        planning=None,
        model=DENOISER,
        scopes=frozenset({"images", "text", "whole_rows", "samples"}),
        defaults={"lora_rank": 0},
    ),
}

DEFAULT_OBJECTIVE = "grpo"
# The objective under which any causal LM answers prompts and is scored by a reward, whatever it was trained with.
ANSWERING_OBJECTIVE = "grpo"
