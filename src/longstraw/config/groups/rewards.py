"""The settings that choose the rewards, and say how they are called."""

from typing import Annotated, Literal

from pydantic import field_validator

from longstraw.config.fields import MAX_COUNT, AnyCase, Number, Numbers, SettingsGroup, Text, Texts, Url, Whole, setting
from longstraw.config.traits import Command, Trait
from longstraw.config.validators import check_pattern


class RewardFields(SettingsGroup):
    reward: Texts | None = setting(
        None,
        "The rewards, each a built-in name, file.py:function, module:function or a sequence-classification model. "
        "Unset: the usual one for the data's layout.",
        min_length=1,
        scope="rollouts",
        traits=Trait.PATH,
        affects=Command.CHECK | Command.EVAL,
        usual_in=Command.TRAIN | Command.CHECK | Command.EVAL,
    )
    reward_weights: Numbers | None = setting(
        None,
        "The weight of each reward function in the total reward. Unset: 1 for each.",
        scope="rollouts",
        affects=Command.CHECK | Command.EVAL,
    )
    best_of_rewards: Texts | None = setting(
        None,
        "The names of rewards of which only the largest weighted one counts in the total.",
        min_length=2,
        scope="rollouts",
        affects=Command.CHECK | Command.EVAL,
    )
    reward_concurrency: Whole | None = setting(
        None,
        "The most calls of each reward at once. Unset: 1 for a plain function, and 64 for an async one and for judge.",
        ge=1,
        le=4096,
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
    )
    reward_retries: Whole | None = setting(
        None,
        "How often a reward is called again after an exception or a timeout. Unset: 0, and 5 for judge.",
        ge=0,
        le=1000,
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
    )
    reward_timeout: Number = setting(
        600.0,
        "The seconds that a reward function may take for one call.",
        gt=0,
        le=MAX_COUNT,
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
    )
    strip_thinking: Annotated[Literal["builtin", "all", "none"], AnyCase] = setting(
        "builtin",
        "Which reward functions get a response with its thinking block removed.",
        scope="rollouts",
        affects=Command.CHECK | Command.EVAL,
    )
    format_pattern: Text | None = setting(
        None,
        "The regular expression that the built-in reward 'format' wants a response to match. Unset: a thinking block, "
        "then an answer.",
        scope="rollouts",
        affects=Command.CHECK | Command.EVAL,
    )
    check_reward: bool = setting(
        True,
        "Before starting, try the reward functions on a right, a wrong and an empty response.",
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
    )
    judge_base_url: Url | None = setting(
        None,
        "The OpenAI-compatible endpoint that the built-in reward 'judge' asks. Its key is JUDGE_API_KEY, or else "
        "OPENAI_API_KEY, in the environment.",
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
    )
    judge_model: Text | None = setting(
        None,
        "The judge's name at that endpoint. Unset: the only model that it lists.",
        scope="rollouts",
        affects=Command.CHECK | Command.EVAL,
    )
    judge_prompt: Text | None = setting(
        None,
        "What the judge is asked, with {question}, {answer}, {response} and any other {column}. Unset: whether the "
        "response agrees with the answer.",
        scope="rollouts",
        affects=Command.CHECK | Command.EVAL,
    )

    _check_format_pattern = field_validator("format_pattern")(check_pattern)
