"""The settings that choose the model, its adapter, and where and in what type it computes."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, field_validator

from longstraw.config.fields import MAX_COUNT, AnyCase, Device, Number, SettingsGroup, Text, Texts, Whole, setting
from longstraw.config.traits import Command, Trait
from longstraw.config.validators import check_keyword_names, lower_or_none

ALL_LINEAR = "all-linear"  # PEFT's word for every linear layer


class ModelFields(SettingsGroup):
    model_name: Text | None = setting(
        None,
        "The model to use: a Hub id, or the folder of a model, an adapter or a run.",
        traits=Trait.PATH | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.ALL,
        usual_in=Command.TRAIN | Command.PLANNING | Command.VERIFY,
    )
    init: Annotated[Literal["pretrained", "random"], AnyCase] = setting(
        "pretrained",
        "Where the weights come from. random takes only the config of model_name, which may then be a JSON file.",
        traits=Trait.SETS_DEFAULTS | Trait.NOT_INHERITED,
        affects=Command.PLANNING | Command.VERIFY,
    )
    config_overrides: dict[str, JsonValue] | None = setting(
        None,
        "Fields to change in the model's config. With init random and a model_type among them, they are the whole "
        "config.",
        traits=Trait.NOT_INHERITED,
        affects=Command.ALL,
    )
    init_from: Text | None = setting(
        None,
        "A file or folder of weights, or an adapter, to load into the model.",
        scope="engine",
        traits=Trait.PATH | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.ALL,
    )
    allow_partial_load: bool = setting(
        False,
        "Continue if the loaded weights lack some of the model's, or hold some that it does not have.",
        scope="language_model",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.INFERENCE | Command.EXPORT | Command.VERIFY,
    )
    tokenizer_name: Text | None = setting(
        None,
        "The Hub id or folder of the tokenizer. Unset: the model's own.",
        scope="language_model",
        traits=Trait.PATH | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.INFERENCE | Command.EXPORT | Command.VERIFY,
    )
    trust_remote_code: bool = setting(
        False,
        "Let the tokenizer and the config run code from the model's folder.",
        traits=Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME | Trait.NOT_RESUMED,
        affects=Command.ALL,
    )
    lora_rank: Whole = setting(
        16,
        "The rank of the LoRA adapter. 0 trains every weight, and is the default for pretrain, mlm, diffusion and init "
        "random.",
        ge=0,
        le=MAX_COUNT,
        traits=Trait.NOT_INHERITED,
        affects=Command.PLANNING | Command.VERIFY,
        usual_in=Command.TRAIN | Command.PLAN | Command.VERIFY,
    )
    lora_alpha: Number | None = setting(
        None, "The alpha of the LoRA adapter. Unset: twice lora_rank.", gt=0, affects=Command.VERIFY
    )
    lora_target_modules: Annotated[Texts, Field(min_length=1)] | None = setting(
        None,
        "The linear layers that get LoRA, as in PEFT: their names, one regular expression, or all-linear. Unset: all "
        "but kv_b_proj.",
        scope="engine",
        traits=Trait.NOT_INHERITED,
        affects=Command.PLANNING | Command.VERIFY,
    )
    lora_experts: bool = setting(
        False,
        "Put LoRA on the routed experts of a mixture-of-experts model too.",
        scope="engine",
        affects=Command.PLANNING | Command.VERIFY,
    )
    peft_config: dict[str, JsonValue] | None = setting(
        None,
        "The fields of a PEFT config, from which the new adapter is made, in place of the settings of LoRA.",
        scope="engine",
        traits=Trait.NOT_INHERITED | Trait.SETS_DEFAULTS,
        affects=Command.PLANNING,
    )
    quantization: Annotated[Literal["nf4"] | None, BeforeValidator(lower_or_none)] = setting(
        None,
        "How to quantize the frozen linear layers. nf4 holds them in 4 bits, as QLoRA does.",
        scope="engine",
        affects=Command.ALL,
    )
    device: Annotated[Device, AnyCase] = setting(
        "auto",
        "The device to compute on. The names of GPUs are for plan, which can predict for one that this machine lacks.",
        traits=Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING | Command.INFERENCE | Command.VERIFY,
        usual_in=Command.PLAN | Command.VERIFY,
    )
    gpu_figures: dict[str, JsonValue] | None = setting(
        None,
        "For plan, the maker's figures of any GPU: memory_gib, tflops and memory_gb_per_second, and optionally more. "
        "With a GPU's name as device, they replace some of its own.",
        scope="engine",
        traits=Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING,
    )
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = setting(
        "auto",
        "The floating-point type to compute in. auto: the fastest that the device supports in hardware.",
        affects=Command.ALL,
        usual_in=Command.EXPORT | Command.VERIFY,
    )

    _check_config_overrides = field_validator("config_overrides")(check_keyword_names)
