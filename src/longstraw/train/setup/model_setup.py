"""The model that a trainer keeps from one run to the next."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.save.saving import SavesModel
from longstraw.parallel.shards import is_shard

_SETTINGS_OF_LOADING = ("init_from", "init", "config_overrides")


@dataclass
class LoadedModel:
    """A model, and all that belongs with it. `model` is None until the user passes one or a run loads one."""

    model: Any = None
    tokenizer: Any = None
    master_weights: dict[str, Tensor] = field(default_factory=dict)  # the fp32 values of trained 16-bit weights
    saver: SavesModel | None = None
    requested: LongStrawConfig = field(default_factory=LongStrawConfig)  # the user's settings for the last run

    def require_no_reload(self, config: LongStrawConfig) -> None:
        """Raise if a model is loaded already, and `config` asks for another one."""
        if self.model is None:
            return
        for name in _SETTINGS_OF_LOADING:
            default = LongStrawConfig.model_fields[name].default
            if getattr(config, name) not in (getattr(self.requested, name), default):
                raise UserError(
                    f"{name} is set, but the model is loaded already. Give model_name in place of the model."
                )
        loaded_name = self.requested.model_name
        if loaded_name not in (None, config.model_name):
            raise UserError(f"This trainer holds {loaded_name}. Make a new trainer for {config.model_name}.")

    def drop_if_sharded(self) -> None:
        """Forget a model with sharded weights, which is of no use once the ranks have disconnected."""
        if self.model is not None and any(is_shard(weight) for weight in self.model.parameters()):
            self.model = None
            self.master_weights = {}
