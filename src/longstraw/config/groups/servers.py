"""The settings of sampling from vLLM servers."""

from typing import Annotated

from pydantic import BeforeValidator

from longstraw.config.fields import MAX_COUNT, Number, SettingsGroup, Url, Whole, setting
from longstraw.config.traits import Command, Trait
from longstraw.config.validators import as_list

_OF_THE_CLUSTER = Trait.NOT_INHERITED | Trait.MAY_CHANGE_ON_RESUME


class ServerFields(SettingsGroup):
    vllm_server_base_url: Annotated[list[Url], BeforeValidator(as_list)] | None = setting(
        None,
        "Sample from this vLLM server, or from a list of them. Their key is VLLM_API_KEY in the environment.",
        min_length=1,
        max_length=1024,
        scope="rollouts",
        traits=_OF_THE_CLUSTER,
        affects=Command.PLANNING,
    )
    max_staleness: Whole = setting(
        0,
        "How many updates old a batch of responses may be when training on it begins. From 1, the servers sample "
        "while the trainer trains.",
        ge=0,
        le=64,
        scope="rollouts",
        traits=_OF_THE_CLUSTER,
        affects=Command.CHECK,
    )
    vllm_server_timeout: Number = setting(
        240.0,
        "The seconds for which the servers may be away or failing, before the run saves a checkpoint and stops.",
        ge=0,
        le=MAX_COUNT,
        scope="rollouts",
        traits=_OF_THE_CLUSTER,
    )
    vllm_request_timeout: Number = setting(
        7200.0,
        "The seconds after which a request is sent again, though its server still answers others.",
        gt=0,
        le=MAX_COUNT,
        scope="rollouts",
        traits=_OF_THE_CLUSTER,
    )
    max_logprob_gap: Number = setting(
        0.15,
        "Stop if a server's log-probabilities differ from the trainer's by more than this on average, for the same "
        "weights.",
        gt=0,
        scope="rollouts",
        traits=_OF_THE_CLUSTER,
    )
