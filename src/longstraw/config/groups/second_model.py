"""The settings of the frozen model that scores responses beside the trained one: a reference, or a teacher."""

from longstraw.config.fields import Number, SettingsGroup, Text, Whole, setting
from longstraw.config.traits import Command, Trait


class SecondModelFields(SettingsGroup):
    ref_model_name: Text | None = setting(
        None,
        "The Hub id or folder of the reference model. Unset: the model that the run began from.",
        scope="reference",
        traits=Trait.PATH | Trait.OBJECTIVE_DATA,
        affects=Command.PLANNING | Command.EVAL,
    )
    reference_adapter: bool = setting(
        False,
        "If the run begins from a trained adapter, keep that in the reference model, which is otherwise the model "
        "under it. It is the default for dpo.",
        scope="reference",
        traits=Trait.OBJECTIVE_DATA,
        affects=Command.PLANNING,
    )
    sync_ref_model: bool = setting(
        False,
        "Move the reference model towards the trained one from time to time. It needs lora_rank 0.",
        scope="reference",
        traits=Trait.OBJECTIVE_DATA,
    )
    ref_model_sync_steps: Whole = setting(512, "The interval of sync_ref_model, in steps.", ge=1, scope="reference")
    ref_model_mixup_alpha: Number = setting(
        0.6, "The share of the way that sync_ref_model moves the reference model.", ge=0, le=1, scope="reference"
    )
    teacher_model_name: Text | None = setting(
        None,
        "The Hub id or folder of the teacher. Unset: the student itself, which then reads each row's teacher_prompt.",
        scope="teacher",
        traits=Trait.PATH | Trait.OBJECTIVE_DATA,
        affects=Command.PLANNING | Command.EVAL,
    )
