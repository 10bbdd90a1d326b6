"""The settings that score held-out data and show samples."""

from typing import Annotated

from pydantic import Field

from longstraw.config.fields import MAX_COUNT, Number, SettingsGroup, Texts, Whole, setting
from longstraw.config.traits import Command, Trait

_Share = Annotated[Number, Field(ge=0, le=1)]


class EvaluationFields(SettingsGroup):
    eval_data: Texts | None = setting(
        None,
        "One or more held-out data sets to score.",
        min_length=1,
        traits=Trait.PATH | Trait.OBJECTIVE_DATA | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
        usual_in=Command.TRAIN | Command.CHECK | Command.EVAL,
    )
    eval_fraction: Number | None = setting(
        None,
        "Hold out this share of train_data for scoring. The rows of one document stay together.",
        gt=0,
        lt=1,
        traits=Trait.OBJECTIVE_DATA,
        affects=Command.CHECK | Command.EVAL,
    )
    eval_steps: Whole | Annotated[Number, Field(lt=1)] | None = setting(
        None,
        "Score the held-out data and save a checkpoint at this interval, in steps. A number under 1 is a share of "
        "num_steps. Unset: only before and after training.",
        gt=0,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    eval_epochs: Number | None = setting(
        None,
        "Score the held-out data and save a checkpoint at this interval, in epochs. It may be combined with "
        "eval_steps.",
        gt=0,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    max_eval_samples: Whole | None = setting(
        None,
        "The most rows to score in each held-out data set. The seed chooses them.",
        ge=1,
        affects=Command.CHECK | Command.EVAL,
        usual_in=Command.EVAL,
    )
    eval_responses: Whole = setting(
        1,
        "The number of responses to score for each held-out row. One is decoded greedily, and several are sampled.",
        ge=1,
        le=MAX_COUNT,
        scope="rollouts",
        affects=Command.EVAL,
        usual_in=Command.EVAL,
    )
    pass_threshold: Number = setting(
        1.0,
        "The lowest reward with which a response counts as a pass in pass@k.",
        scope="rollouts",
        affects=Command.EVAL,
    )
    pass_rate_range: Annotated[list[_Share], Field(min_length=2, max_length=2)] | None = setting(
        None,
        "Have `eval` write the rows whose share of passing responses is from the first of these numbers to the second.",
        scope="rollouts",
        traits=Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.EVAL,
    )
    sample_prompts: Texts | None = setting(
        None,
        "Prompts for which to show the model's output at each evaluation. Unset: prompts from the first rows.",
        min_length=1,
        max_length=64,
        scope="samples",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    sample_steps: Whole | None = setting(
        None,
        "Show the model's output for sample_prompts at this interval, in steps, as well as at each evaluation.",
        ge=1,
        scope="samples",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
