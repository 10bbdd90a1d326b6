"""The settings of AdamW, its learning-rate schedule and the moving average of the weights."""

from typing import Annotated, Literal

from longstraw.config.fields import AnyCase, Number, SettingsGroup, Whole, setting
from longstraw.config.traits import Command, Trait


class OptimizerFields(SettingsGroup):
    learning_rate: Number = setting(
        1e-6,
        "The peak learning rate of AdamW. LoRA usually needs far more than the default, such as 2e-4.",
        ge=0,
        usual_in=Command.TRAIN,
    )
    lr_scheduler_type: Annotated[Literal["constant", "constant_with_warmup", "linear", "cosine"], AnyCase] = setting(
        "constant", "How the learning rate changes after warm-up."
    )
    min_learning_rate: Number = setting(0.0, "The learning rate that the linear and cosine schedules fall to.", ge=0)
    warmup_steps: Number = setting(
        0.0,
        "The number of steps over which the learning rate rises linearly from 0. A number under 1 is a share of "
        "num_steps.",
        ge=0,
    )
    weight_decay: Number = setting(0.0, "The weight decay of AdamW, which applies to matrices only.", ge=0)
    adam_beta1: Number = setting(0.9, "The decay rate of AdamW's first moment.", ge=0, lt=1)
    adam_beta2: Number = setting(0.999, "The decay rate of AdamW's second moment.", ge=0, lt=1)
    adam_epsilon: Number = setting(1e-8, "The epsilon in AdamW's denominator.", gt=0)
    max_grad_norm: Number = setting(1.0, "Clip the gradient to this norm. 0 turns clipping off.", ge=0)
    max_skipped_steps: Whole = setting(
        5,
        "Stop training after this many steps in a row are skipped because the gradient is not finite.",
        ge=1,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    embedding_epochs: Number | None = setting(
        None, "Freeze the embeddings after this many epochs.", ge=0, scope="language_model"
    )
    ema_decay: Number | None = setting(
        None,
        "Keep an exponential moving average of the trained weights, with this decay. Unset: keep none.",
        gt=0,
        lt=1,
        affects=Command.PLANNING,
    )
    use_ema: bool = setting(
        False,
        "Score, sample from and export the moving average of the weights, in place of the weights themselves.",
        affects=Command.INFERENCE | Command.EXPORT,
        usual_in=Command.EXPORT,
    )
