"""The traits of a setting: all that the rest of the code needs to know about it, beside its type and default.

Each setting declares its traits on its own field, in `groups/`. Code asks for them with `table.settings_with` and
`table.traits_of`, and keeps no list of names.
"""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal

# A setting with a scope is used only by the objectives whose row of the objective table lists that scope.
Scope = Literal[
    "rollouts",  # responses are sampled and scored by a reward
    "prompts",  # rows hold only prompts, to which the model samples responses
    "shared_prompt",  # responses follow one read of their prompt, and a second model may score them too
    "reference",  # that second model is the one that training began from
    "teacher",  # that second model is a teacher
    "completions",  # rows hold the completion to learn
    "given_responses",  # rows hold a prompt with what follows it, so their end can be cut off
    "chat",  # rows hold prompts, which go through the chat template
    "whole_rows",  # rows are not packed, so one can be too long
    "text",  # rows hold plain text or a caption
    "corpus",  # text is tokenized into a cache and packed
    "images",  # rows hold images
    "language_model",  # the model has a tokenizer and token embeddings
    "engine",  # the model is a causal LM that runs on the engine
    "next_token",  # the loss is the next token's cross-entropy
    "masking",  # the loss is that of masked tokens
    "samples",  # the run can show the model's output for some prompts
]


class Trait(Flag):
    """A yes-or-no property of a setting. Combine several with `|`."""

    NONE = 0
    # Its value is one or more paths or Hub ids. A path that the file system could not hold is refused.
    PATH = auto()
    # It is one of the engine's sizes, which the planner chooses from the memory budget if its value is auto.
    AUTO_SIZE = auto()
    # It says how the work and the weights are divided among the ranks.
    PARALLEL_LAYOUT = auto()
    # It names the code that runs episodes. The trainer takes an argument of the same name.
    HARNESS = auto()
    # It shapes generated text, so it does nothing in a run that generates none.
    GENERATION = auto()
    # It shapes the distribution that tokens are drawn from, so it does nothing in greedy decoding.
    SAMPLING = auto()
    # The defaults of other settings follow from it, so a resumed run needs it to tell which of them were given.
    SETS_DEFAULTS = auto()
    # It describes the objective's data or loss, so a run that is scored under another objective does not pass it on.
    OBJECTIVE_DATA = auto()
    # eval, generate and export do not take it from a run. It suits only the machine that the run was on, or is a
    # permission that each user must give, or comes with each checkpoint.
    NOT_INHERITED = auto()
    # A resumed run may give it another value. Data and weights may move, as they are compared by what they hold.
    MAY_CHANGE_ON_RESUME = auto()
    # A resumed run does not take it from the run's `config.yaml`.
    NOT_RESUMED = auto()


class Command(Flag):
    """A command that takes settings. Combine several with `|`."""

    NONE = 0
    TRAIN = auto()
    CHECK = auto()
    PLAN = auto()
    EVAL = auto()
    GENERATE = auto()
    EXPORT = auto()
    VERIFY = auto()
    SERVE = auto()

    PLANNING = CHECK | PLAN  # both predict a run's memory and time
    INFERENCE = EVAL | GENERATE | SERVE
    ALL = TRAIN | PLANNING | INFERENCE | EXPORT | VERIFY


@dataclass(frozen=True)
class SettingTraits:
    """What a setting's field carries in its metadata."""

    scope: Scope | None  # None if every objective uses the setting
    traits: Trait
    affects: Command  # the commands whose `--help` shows it; the others accept it too
    usual_in: Command  # the commands whose `--help` shows it first
