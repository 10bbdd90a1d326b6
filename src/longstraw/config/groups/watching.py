"""The settings that label a run, send its metrics to trackers, and profile it."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from longstraw.config.fields import Label, Number, SettingsGroup, Whole, setting
from longstraw.config.traits import Trait
from longstraw.config.validators import as_list, as_tracker_names, check_whole_or_share

TrackerName = Literal["tensorboard", "wandb", "swanlab", "mlflow", "trackio"]


class WatchingFields(SettingsGroup):
    name: Label | None = setting(
        None, "The run's name in run.json, reports and trackers.", traits=Trait.MAY_CHANGE_ON_RESUME
    )
    description: Label | None = setting(None, "A note on what the run is for.", traits=Trait.MAY_CHANGE_ON_RESUME)
    report_to: Annotated[list[TrackerName] | None, BeforeValidator(as_tracker_names)] = setting(
        None, "The experiment trackers to send metrics and samples to.", traits=Trait.MAY_CHANGE_ON_RESUME
    )
    project: Label | None = setting(
        None,
        "The project that the trackers log to. Unset: the one in the tracker's own environment variable, or else "
        "longstraw.",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    report_offline: bool = setting(
        False, "Make the trackers write only to the run folder, and upload nothing.", traits=Trait.MAY_CHANGE_ON_RESUME
    )
    logging_steps: Number = setting(
        1.0,
        "Send the trackers the mean of the metrics at this interval, in steps. A number under 1 is a share of "
        "num_steps.",
        gt=0,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    report_samples: Whole = setting(
        4,
        "The number of responses to send the trackers with the metrics, ranging from the best to the worst.",
        ge=0,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    peak_tflops: Number | None = setting(
        None,
        "The device's peak speed in TFLOPS, for computing MFU. Unset: a known or measured figure.",
        gt=0,
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    profile: Annotated[list[Annotated[Whole, Field(ge=1)]], BeforeValidator(as_list)] | None = setting(
        None, "The numbers of the steps for which to write a torch profiler trace.", traits=Trait.MAY_CHANGE_ON_RESUME
    )
    debug: bool = setting(
        False, "Run CUDA synchronously, and turn on NCCL's logs.", traits=Trait.MAY_CHANGE_ON_RESUME | Trait.NOT_RESUMED
    )

    _check_logging_steps = field_validator("logging_steps")(check_whole_or_share)
