"""The settings that say what a run trains for, for how long, and with how many rows in a step."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from longstraw.config.fields import MAX_COUNT, AnyCase, Count, Number, SettingsGroup, Text, Whole, setting
from longstraw.config.traits import Command, Trait
from longstraw.objectives.registry import DEFAULT_OBJECTIVE, OBJECTIVES

if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[*OBJECTIVES]

_Epochs = Annotated[Whole, Field(ge=0)]
_Batches = Annotated[Whole, Field(ge=1, le=MAX_COUNT)]


class RunFields(SettingsGroup):
    output_dir: Text | None = setting(
        None,
        "The folder to write to. Unset: a new folder under runs/.",
        traits=Trait.PATH | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
        usual_in=Command.TRAIN,
    )
    objective: Annotated[ObjectiveName, AnyCase] = setting(
        DEFAULT_OBJECTIVE,
        "The training objective.",
        traits=Trait.SETS_DEFAULTS,
        affects=Command.PLANNING | Command.EVAL,
        usual_in=Command.TRAIN | Command.CHECK,
    )
    num_steps: Whole | None = setting(
        None,
        "The number of optimizer steps. Unset: as many as num_train_epochs takes.",
        ge=1,
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK,
        usual_in=Command.TRAIN,
    )
    num_train_epochs: Number | None = setting(
        None,
        "The number of epochs (passes over the data), which may be a fraction. Unset: one.",
        gt=0,
        le=2**31,
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK,
    )
    batch_size: Count | None = setting(
        None,
        "The number of rows in a batch, over all ranks. auto: the most that fit in memory. Unset: 8, or "
        "questions_per_document for grpo and distill.",
        traits=Trait.SETS_DEFAULTS | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING | Command.EVAL,
    )
    gradient_accumulation_steps: Whole = setting(
        1,
        "The number of batches in each optimizer step.",
        ge=1,
        le=MAX_COUNT,
        traits=Trait.SETS_DEFAULTS | Trait.NOT_INHERITED,
        affects=Command.PLANNING,
    )
    accumulation_schedule: dict[_Epochs, _Batches] | None = setting(
        None,
        "The number of batches in each step after given numbers of epochs. {2: 4, 5: 8} means 4 after 2 epochs, and 8 "
        "after 5.",
        traits=Trait.SETS_DEFAULTS | Trait.NOT_INHERITED,
        affects=Command.CHECK,
    )
    prompts_per_step: Whole = setting(
        1,
        "The number of rows in each step. Unset: batch_size times gradient_accumulation_steps.",
        ge=1,
        le=2**31,
        traits=Trait.NOT_INHERITED,
        affects=Command.PLANNING,
    )
    questions_per_document: Whole = setting(
        1,
        "Put this many rows of one document into the same step, so that the document is read once for all of them.",
        ge=1,
        le=MAX_COUNT,
        scope="prompts",
        affects=Command.PLANNING,
    )
    seed: Whole = setting(
        0,
        "The seed of LoRA's initial weights, of the order of rows and of all sampling.",
        ge=0,
        lt=2**32,
        affects=Command.CHECK | Command.EVAL | Command.GENERATE | Command.VERIFY,
    )
