"""The building blocks of a setting's declaration: `setting`, and types that accept the ways people write values."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from longstraw.config.traits import Command, Scope, SettingTraits, Trait
from longstraw.config.validators import (
    as_duration_text,
    as_interval_text,
    as_list,
    as_url,
    check_not_boolean,
    lower_case,
    number_as_text,
    path_as_text,
)

MAX_CONTEXT_LENGTH = 16_777_216
MAX_COUNT = 2**20  # the limit on a count that sets memory or time

AnyCase = BeforeValidator(lower_case)
Auto = Annotated[Literal["auto"], AnyCase]
Whole = Annotated[int, BeforeValidator(check_not_boolean)]
Count = Annotated[Whole, Field(ge=1, le=MAX_CONTEXT_LENGTH)] | Auto
Number = Annotated[float, BeforeValidator(check_not_boolean), Field(allow_inf_nan=False)]
Numbers = Annotated[list[Number], BeforeValidator(as_list)]
Text = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
Label = Annotated[Text, BeforeValidator(number_as_text), Field(max_length=10_000)]
Duration = Annotated[str, BeforeValidator(as_duration_text)]
Interval = Annotated[str, BeforeValidator(as_interval_text)]
Url = Annotated[str, AfterValidator(as_url)]
Device = Literal["auto", "cpu", "cuda", "p4", "t4", "rtx4090", "rtx5090", "l40s", "a100", "h100", "h20", "h200", "b200"]
LossName = Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
PreferenceLossName = Literal["sigmoid", "hinge", "ipo"]


class SettingsGroup(BaseModel):
    """The base class of the groups of settings. A setting belongs to the group that declares it."""

    # A group is seldom instantiated by itself, so building its validator in advance would only slow the import.
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)


def setting(
    default: Any,
    description: str,
    *,
    scope: Scope | None = None,
    traits: Trait = Trait.NONE,
    affects: Command = Command.NONE,
    usual_in: Command = Command.NONE,
    **limits: Any,
) -> Any:
    """Declare a setting. `SettingTraits` explains the named keywords, and `limits` are pydantic's, such as `ge`.

    Every setting affects `train`, so `affects` names only the other commands.
    """
    field = Field(default=default, description=description, **limits)
    field.metadata.append(SettingTraits(scope, traits, Command.TRAIN | affects, usual_in))
    return field
