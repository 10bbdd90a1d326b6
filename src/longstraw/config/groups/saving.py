"""The settings that write checkpoints and resume from them."""

from typing import Annotated

from pydantic import Field, field_validator

from longstraw.config.fields import Auto, Duration, Interval, Number, SettingsGroup, Whole, setting
from longstraw.config.traits import Command, Trait
from longstraw.config.validators import check_whole_or_share


class SavingFields(SettingsGroup):
    resume: bool = setting(
        False,
        "Continue from the newest complete checkpoint in output_dir, or start from the beginning if it has none.",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.CHECK,
    )
    save_steps: Annotated[Number, Field(ge=0)] | Auto = setting(
        "auto",
        "The number of steps between checkpoints. A number under 1 is a share of num_steps, and 0 turns these "
        "checkpoints off. auto: an interval computed from mtbf.",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    save_epochs: Number | None = setting(
        None,
        "Save a checkpoint at this interval, in epochs, in addition to those of save_steps.",
        gt=0,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    mtbf: Duration = setting(
        "4h",
        "The expected mean time between failures, from which save_steps and snapshot_interval auto are computed.",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING,
    )
    snapshot_interval: Interval = setting(
        "auto",
        "The time between snapshots inside a step, such as 5m, from which a resumed run goes on. 0 turns snapshots "
        "off. auto: an interval computed from mtbf.",
        scope="engine",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING,
    )
    save_total_limit: Whole | None = setting(
        3,
        "The number of recent checkpoints to keep. The best one is kept too. null keeps all.",
        ge=1,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    compress_checkpoints: bool = setting(
        False,
        "Compress the state that a checkpoint holds for resuming, with Zstandard.",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )

    _check_save_steps = field_validator("save_steps")(check_whole_or_share)
