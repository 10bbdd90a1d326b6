"""Finding and loading a teacher, or a reference model of its own. Every rank holds the whole of it."""

from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.load.opening import open_model
from longstraw.models.load.source import ModelSource, find_source


def settings_of(name: str, config: LongStrawConfig) -> LongStrawConfig:
    """Return settings that load the model `name` on the run's device and in its type.

    A teacher is as it is stored. A reference model has the positions and the quantization of the one it stands for.
    """
    names = ["device", "gpu_figures", "dtype", "trust_remote_code"]
    if not config.teacher_model_name:
        names += ["max_context_length", "quantization"]
    shared = {key: getattr(config, key) for key in names}
    return LongStrawConfig(model_name=name, lora_rank=1, **shared)  # any rank but 0 allows a quantized checkpoint


def find_second_model(name: str, config: LongStrawConfig) -> ModelSource:
    try:
        return find_source(settings_of(name, config), None)
    except UserError as error:
        raise type(error)(f"{_setting(config)}: {error}") from None


def with_second_model_checked(
    config: LongStrawConfig, source: ModelSource, tokenizer: Any, longest: int
) -> LongStrawConfig:
    """Return the settings with the second model's name resolved. Raise unless it can read the trained model's ids.

    `longest` is the most tokens that it has to read. No weights are loaded.
    """
    name, setting = config.second_model_name, _setting(config)
    if name is None:
        return config
    second = find_second_model(name, config)
    remedy = "Both models must have the same tokens, so choose one of the same family."
    if second.vocabulary != source.vocabulary:
        raise UserError(
            f"{setting} {name} has a vocabulary of {second.vocabulary:,} tokens, and the trained model one of "
            f"{source.vocabulary:,}. {remedy}"
        )
    if not second.lacks_tokenizer:
        own_ids = tokenizer.get_vocab()
        tokens = {
            number: token for token, number in second.load_tokenizer(settings_of(name, config)).get_vocab().items()
        }
        for token, number in sorted(own_ids.items(), key=lambda item: item[1]):
            if tokens.get(number, token) != token:
                raise UserError(
                    f"{setting} {name} has another vocabulary: its token {number:,} is {tokens[number]!r}, and the "
                    f"trained model's is {token!r}. {remedy}"
                )
    if longest > second.context_length:
        raise UserError(
            f"{setting} {name} takes {second.context_length:,} tokens, and would have to read {longest:,}. Set "
            "max_context_length and overlong, or choose a model with a longer context."
        )
    return config.updated({setting: second.name})


def load_second_model(name: str, config: LongStrawConfig) -> Any:
    source = find_second_model(name, config)
    return open_model(source.settled(settings_of(name, config)), source).requires_grad_(False)


def _setting(config: LongStrawConfig) -> str:
    return "teacher_model_name" if config.teacher_model_name else "ref_model_name"
