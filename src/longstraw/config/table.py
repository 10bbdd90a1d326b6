"""All settings, in the one flat namespace that Python, YAML and flags share, and the queries on their traits.

To add a setting, declare it in its module of `groups/`. Its flag, its help and its checks follow from that.
"""

from pydantic import field_validator

from longstraw.config.fields import SettingsGroup
from longstraw.config.groups.agents import AgentFields
from longstraw.config.groups.data import DataFields
from longstraw.config.groups.diffusion import DiffusionFields
from longstraw.config.groups.engine import EngineFields
from longstraw.config.groups.evaluation import EvaluationFields
from longstraw.config.groups.loss import LossFields
from longstraw.config.groups.memory import MemoryFields
from longstraw.config.groups.model import ModelFields
from longstraw.config.groups.optimizer import OptimizerFields
from longstraw.config.groups.ranks import RankFields
from longstraw.config.groups.rewards import RewardFields
from longstraw.config.groups.run import RunFields
from longstraw.config.groups.sampling import SamplingFields
from longstraw.config.groups.saving import SavingFields
from longstraw.config.groups.second_model import SecondModelFields
from longstraw.config.groups.servers import ServerFields
from longstraw.config.groups.watching import WatchingFields
from longstraw.config.traits import SettingTraits, Trait
from longstraw.config.validators import check_paths

# The groups by their titles, in the order of `--help`, of the docs and of a run's `config.yaml`.
GROUPS: dict[str, type[SettingsGroup]] = {
    "Model": ModelFields,
    "Ranks": RankFields,
    "Data": DataFields,
    "Rewards": RewardFields,
    "Evaluation": EvaluationFields,
    "Run": RunFields,
    "Saving and resuming": SavingFields,
    "Watching": WatchingFields,
    "Engine": EngineFields,
    "Memory": MemoryFields,
    "Sampling": SamplingFields,
    "Servers": ServerFields,
    "Agents": AgentFields,
    "Loss": LossFields,
    "Reference and teacher": SecondModelFields,
    "Diffusion": DiffusionFields,
    "Optimizer": OptimizerFields,
}


def _collect_traits() -> dict[str, SettingTraits]:
    found = {}
    for group in GROUPS.values():
        for name, field in group.model_fields.items():
            (found[name],) = (item for item in field.metadata if isinstance(item, SettingTraits))
    return found


_TRAITS = _collect_traits()


def traits_of(name: str) -> SettingTraits:
    """Return the traits that the setting `name` declares."""
    return _TRAITS[name]


def settings_with(trait: Trait) -> tuple[str, ...]:
    """Return the names of the settings that have `trait`, in the table's order."""
    return tuple(name for name, declared in _TRAITS.items() if trait in declared.traits)


# pydantic takes fields from the last base class first, so these are the groups in reverse.
class SettingsTable(
    OptimizerFields,
    DiffusionFields,
    SecondModelFields,
    LossFields,
    AgentFields,
    ServerFields,
    SamplingFields,
    MemoryFields,
    EngineFields,
    WatchingFields,
    SavingFields,
    RunFields,
    EvaluationFields,
    RewardFields,
    DataFields,
    RankFields,
    ModelFields,
):
    """Every setting, each checked by itself. `LongStrawConfig` adds the rules that hold between settings."""

    _check_paths = field_validator(*settings_with(Trait.PATH))(check_paths)
