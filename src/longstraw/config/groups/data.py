"""The settings that read the data, turn its rows into prompts, and put them in order."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, field_validator

from longstraw.config.fields import (
    MAX_CONTEXT_LENGTH,
    AnyCase,
    Number,
    SettingsGroup,
    Text,
    Whole,
    setting,
)
from longstraw.config.traits import Command, Trait
from longstraw.config.validators import as_date_text, as_list, check_keyword_names, one_or_list

_Locations = Annotated[Text | Annotated[list[Text], Field(min_length=2, max_length=1024)], BeforeValidator(one_or_list)]
_Weights = Annotated[list[Annotated[Number, Field(ge=0)]], BeforeValidator(as_list)]
_Steps = Annotated[Whole, Field(ge=0)]
_Tokens = Annotated[Whole, Field(ge=1, le=MAX_CONTEXT_LENGTH)]


class DataFields(SettingsGroup):
    train_data: _Locations | None = setting(
        None,
        "The training data: a file, a folder, or a Hub data set written as owner/name:subset@split. For grpo and "
        "distill it may be a list of them.",
        traits=Trait.PATH | Trait.OBJECTIVE_DATA | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
        usual_in=Command.TRAIN | Command.CHECK,
    )
    data_weights: _Weights | None = setting(
        None,
        "How many of the prompts come from each data set of train_data, in proportion. Unset: as many as it has rows.",
        scope="rollouts",
        traits=Trait.NOT_INHERITED,
        affects=Command.CHECK,
    )
    length_schedule: dict[_Steps, _Tokens] | None = setting(
        None,
        "The most tokens in a prompt after given numbers of steps, as in {0: 20000, 100: 60000}. Longer rows wait.",
        min_length=1,
        scope="rollouts",
        traits=Trait.NOT_INHERITED,
        affects=Command.CHECK,
    )
    prompt_column: Text | None = setting(
        None,
        "The name of the column that holds the prompt, if it is not 'prompt'. a.b names the field b of the column a.",
        scope="chat",
        affects=Command.CHECK | Command.EVAL,
    )
    context_column: Text | None = setting(
        None,
        "The name of the column that holds the context, if it is not 'context'.",
        scope="prompts",
        affects=Command.CHECK | Command.EVAL,
    )
    question_column: Text | None = setting(
        None,
        "The name of the column that holds the question, if it is not 'question'.",
        scope="prompts",
        affects=Command.CHECK | Command.EVAL,
    )
    answer_column: Text | None = setting(
        None,
        "The name of the column that holds the answer, if it is not 'answer'.",
        scope="prompts",
        affects=Command.CHECK | Command.EVAL,
    )
    completion_column: Text | None = setting(
        None,
        "The name of the column that holds the completion to learn, if it is not 'completion'.",
        scope="completions",
        affects=Command.CHECK | Command.EVAL,
    )
    loss_on: Annotated[Literal["assistant", "completion", "all"], AnyCase] = setting(
        "assistant",
        "The tokens that sft trains. assistant: what the assistant would have drawn. completion: all that follows the "
        "prompt, or the whole of a row that has none. all: the prompt too.",
        scope="completions",
        affects=Command.CHECK | Command.EVAL,
    )
    text_column: Text | None = setting(
        None,
        "The name of the column that holds the text, or an image's caption, if it is not 'text'.",
        scope="text",
        affects=Command.CHECK | Command.EVAL,
    )
    image_column: Text | None = setting(
        None,
        "The name of the column that holds the image, if it is not 'image'.",
        scope="images",
        affects=Command.CHECK | Command.EVAL,
    )
    cache_dir: Text | None = setting(
        None,
        "The folder in which a text corpus is cached as tokens. Unset: ~/.cache/longstraw.",
        scope="corpus",
        traits=Trait.PATH | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL,
    )
    num_workers: Whole = setting(
        0,
        "The number of threads that load the rows of later steps while a step runs.",
        ge=0,
        le=256,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    prompt_template: Text | None = setting(
        None,
        "A template that makes each prompt from a row's columns, each written as {name}.",
        scope="prompts",
        affects=Command.CHECK | Command.EVAL,
    )
    use_chat_template: bool = setting(
        True,
        "Send a prompt that is made from columns through the chat template, as a user's message.",
        scope="prompts",
        affects=Command.CHECK | Command.EVAL | Command.GENERATE,
    )
    bad_rows: Annotated[Literal["error", "skip"], AnyCase] = setting(
        "error", "Whether a faulty row is an error or is skipped.", affects=Command.CHECK | Command.EVAL
    )
    shuffle_dataset: bool = setting(True, "Shuffle the training rows anew for each epoch.")
    chat_template_kwargs: dict[str, JsonValue] | None = setting(
        None,
        "Keyword arguments to pass to the chat template.",
        scope="chat",
        affects=Command.CHECK | Command.INFERENCE | Command.EXPORT,
    )
    chat_template_date: Annotated[Text, BeforeValidator(as_date_text)] | None = setting(
        None,
        "The date that a chat template writes as today's, such as 2026-03-31. Unset: the day on which the run began.",
        scope="chat",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.INFERENCE,
    )
    split_special_tokens: bool = setting(
        True,
        "Tokenize as plain text any control token that a message, a document or a tool's result quotes.",
        scope="chat",
        affects=Command.CHECK | Command.INFERENCE,
    )
    parser_version: Whole = setting(
        2,
        "The version of the rules by which rows become tokens and documents. A run keeps the one that it began with.",
        ge=1,
        le=2,
        scope="chat",
        affects=Command.CHECK | Command.INFERENCE,
    )
    max_context_length: Whole | None = setting(
        None,
        "The most tokens in a prompt and its response together. YaRN extends a model whose own limit is lower. Unset: "
        "the model's own limit.",
        ge=2,
        le=MAX_CONTEXT_LENGTH,
        traits=Trait.OBJECTIVE_DATA,
        affects=Command.ALL,
        usual_in=Command.PLANNING,
    )
    overlong: Annotated[Literal["error", "skip", "truncate_middle"], AnyCase] = setting(
        "error",
        "What to do with a prompt that does not fit in max_context_length.",
        scope="whole_rows",
        traits=Trait.OBJECTIVE_DATA,
        affects=Command.CHECK | Command.EVAL | Command.GENERATE,
    )
    truncation_length: Whole | None = setting(
        None,
        "Cut each row to its first so many tokens, and skip one that then has nothing to learn. Unset: cut nothing.",
        ge=2,
        le=MAX_CONTEXT_LENGTH,
        scope="given_responses",
        traits=Trait.OBJECTIVE_DATA,
        affects=Command.CHECK | Command.EVAL,
    )

    _check_chat_template_kwargs = field_validator("chat_template_kwargs")(check_keyword_names)
