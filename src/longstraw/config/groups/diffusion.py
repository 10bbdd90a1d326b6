"""The settings that train a denoiser and sample images from it."""

from typing import Annotated, Literal

from longstraw.config.fields import AnyCase, Number, SettingsGroup, Text, Whole, setting
from longstraw.config.traits import Command, Trait


class DiffusionFields(SettingsGroup):
    text_encoder_name: Text | None = setting(
        None,
        "The Hub id or folder of the text encoder that embeds captions. Unset: the model's own.",
        scope="images",
        traits=Trait.PATH | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK | Command.EVAL | Command.EXPORT,
    )
    prediction_type: Annotated[Literal["epsilon", "v_prediction", "sample"] | None, AnyCase] = setting(
        None,
        "What the denoiser predicts. Unset: what its scheduler says, or v_prediction if it has no scheduler.",
        scope="images",
        affects=Command.CHECK | Command.EVAL | Command.EXPORT,
    )
    condition_dropout: Number = setting(
        0.1, "The share of rows that are trained without their caption.", ge=0, le=1, scope="images"
    )
    guidance_scale: Number = setting(
        7.5,
        "The scale of classifier-free guidance in sampled images. 1 means no guidance.",
        ge=0,
        scope="images",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    num_inference_steps: Whole = setting(
        25,
        "The number of DDIM steps for a sampled image.",
        ge=1,
        le=1000,
        scope="images",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
