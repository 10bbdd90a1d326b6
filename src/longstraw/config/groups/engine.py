"""The settings that choose how the engine computes the prompt's gradient and how it decodes."""

from typing import Annotated, Literal

from longstraw.config.fields import AnyCase, Auto, Number, SettingsGroup, setting
from longstraw.config.traits import Command, Trait


class EngineFields(SettingsGroup):
    gradient: Annotated[Literal["exact", "sampled", "detached"], AnyCase] = setting(
        "exact",
        "How the gradient flows back through the prompt. exact sweeps every chunk. sampled sweeps some, for an "
        "unbiased estimate. detached sweeps none, and is biased.",
        scope="shared_prompt",
        affects=Command.PLANNING | Command.VERIFY,
        usual_in=Command.VERIFY,
    )
    sweep_share: Number = setting(
        0.25,
        "The average share of a prompt's chunks that are swept when gradient is sampled.",
        gt=0,
        le=1,
        scope="shared_prompt",
        affects=Command.PLANNING | Command.VERIFY,
    )
    cuda_graphs: bool | Auto = setting(
        "auto",
        "On a GPU, decode each token as one CUDA graph. auto: do so unless the ranks divide the weights.",
        scope="engine",
        traits=Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.PLANNING | Command.INFERENCE,
    )
