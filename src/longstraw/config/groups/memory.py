"""The settings that bound a run's memory, and the sizes that are chosen to fit in it."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from longstraw.config.fields import Auto, Count, Number, SettingsGroup, Text, Whole, setting
from longstraw.config.traits import Command, Trait
from longstraw.config.validators import as_size_text, none_if_auto

_AUTO_SIZE_TRAITS = Trait.AUTO_SIZE | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME | Trait.NOT_RESUMED


class MemoryFields(SettingsGroup):
    memory_budget: Annotated[str | None, BeforeValidator(as_size_text)] = setting(
        None,
        "The most memory to use on the device, such as 2GiB. On a CPU it bounds resident memory. Unset: what is free.",
        traits=Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING | Command.INFERENCE,
        usual_in=Command.TRAIN | Command.PLANNING,
    )
    memory_warn_threshold: Number = setting(
        0.9,
        "Warn when this share of the memory is in use.",
        gt=0,
        le=1,
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.INFERENCE,
    )
    memory_critical_threshold: Number = setting(
        0.95,
        "When this share of the memory is in use, lower the sizes, and go on from a snapshot or redo the step.",
        ge=0.1,
        le=1,
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING | Command.INFERENCE,
    )
    chunk_size: Count = setting(
        "auto",
        "The number of prompt tokens in one chunk, which is one autograd graph. auto: chosen to fit the budget.",
        scope="engine",
        traits=_AUTO_SIZE_TRAITS,
        affects=Command.PLANNING | Command.INFERENCE | Command.VERIFY,
    )
    replay_batch_size: Count = setting(
        "auto",
        "The most responses or rows in one autograd graph. auto: chosen to fit the budget.",
        traits=_AUTO_SIZE_TRAITS,
        affects=Command.PLANNING | Command.EVAL,
    )
    replay_tokens: Count = setting(
        "auto",
        "The most tokens of responses or rows in one autograd graph. A longer one is read and swept in chunks. auto: "
        "chosen to fit the budget.",
        scope="engine",
        traits=_AUTO_SIZE_TRAITS,
        affects=Command.PLANNING | Command.EVAL,
    )
    sample_batch_size: Count = setting(
        "auto",
        "The most responses that are sampled at once. auto: chosen to fit the budget.",
        scope="engine",
        traits=_AUTO_SIZE_TRAITS,
        affects=Command.PLANNING | Command.EVAL,
    )
    kept_tokens: Annotated[Whole, Field(ge=0)] | Auto = setting(
        "auto",
        "The number of prompt tokens whose graphs are kept from the read, so that the sweep need not recompute them. "
        "auto: chosen to fit the budget.",
        scope="engine",
        traits=_AUTO_SIZE_TRAITS,
        affects=Command.PLANNING,
    )
    merge_lora: bool | Auto = setting(
        "auto",
        "Sample from a faster copy of the weights: with LoRA merged in if they are float32, and packed on a CPU. "
        "auto: chosen to fit the budget.",
        scope="engine",
        traits=_AUTO_SIZE_TRAITS,
        affects=Command.PLANNING | Command.INFERENCE,
    )
    recompute_layers: bool | Auto = setting(
        "auto",
        "Build one layer's autograd graph at a time, which allows a larger chunk for one more forward pass without "
        "attention. auto: chosen to fit the budget.",
        scope="engine",
        traits=_AUTO_SIZE_TRAITS,
        affects=Command.PLANNING,
    )
    keep_attention: bool | Auto = setting(
        "auto",
        "Keep attention's results from the read in the tiers, so that the sweep does not attend forward again. auto: "
        "chosen to fit the budget.",
        scope="engine",
        traits=_AUTO_SIZE_TRAITS,
        affects=Command.PLANNING,
    )
    capsule_ratio: Annotated[Number | None, BeforeValidator(none_if_auto)] = setting(
        None,
        "The largest share of a prompt's state that stays on the device. The rest is offloaded. Unset: as much as "
        "fits.",
        ge=0,
        le=1,
        scope="engine",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING | Command.INFERENCE,
    )
    cpu_offload: bool = setting(
        True,
        "With a GPU, offload a prompt's state to pinned host memory before any of it goes to disk.",
        scope="engine",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING | Command.INFERENCE,
    )
    offload_dir: Text | None = setting(
        None,
        "The folder for state that is offloaded to disk. Unset: the system's temporary folder.",
        scope="engine",
        traits=Trait.PATH | Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING | Command.INFERENCE,
    )
