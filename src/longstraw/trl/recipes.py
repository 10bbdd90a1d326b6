"""Reading a recipe of TRL's: the YAML file that `trl grpo --config` and its like take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.config.validators import as_list
from longstraw.errors import UserError
from longstraw.models.load.source import find_source
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.registry import OBJECTIVES
from longstraw.records.launcher import Launcher
from longstraw.trl.fields import Fields, defaults_of, import_trl
from longstraw.trl.translation import Settings, balancing, evaluates, resumes, translate

_OF_THE_SCRIPTS = dict.fromkeys(("reward_funcs", "reward_model_name_or_path", "datasets", "env"))
_LORA_FIELDS = "lora_alpha lora_dropout use_rslora use_dora".split()
_PREFIXED_LORA_FIELDS = "r target_modules target_parameters modules_to_save task_type".split()


def read_recipe(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """Return the settings of a recipe, which may hold some of longstraw's too. `flags` override them."""
    trl, terminal = import_trl(), Terminal()
    objective = str(flags.get("objective") or recipe.get("objective") or _evident_objective(recipe)).lower()
    spec = LongStrawConfig(objective=objective).objective_spec
    if spec.trl_config is None:
        raise UserError(f"This is a recipe of TRL's, and none of those is read for the objective {objective}.")
    defaults = dict(_OF_THE_SCRIPTS)
    for config_class in (trl.ScriptArguments, trl.ModelConfig, getattr(trl, spec.trl_config)):
        defaults |= defaults_of(config_class)
    fields = Fields(spec.trl_config, {name: recipe.get(name, value) for name, value in defaults.items()}, defaults)
    launcher = Launcher.find()
    try:
        settings = {"objective": objective, "dtype": fields["dtype"] or "auto"}
        settings |= translate(fields, launcher.ranks if launcher else 1) | _model(fields) | _data(fields)
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"A value of this recipe is not of the kind that TRL takes: {error}.") from None
    if flags.get("num_train_epochs"):
        settings["num_steps"] = None
    if "num_steps" in flags:
        settings["num_train_epochs"] = None
    if "lora_rank" in flags:
        settings.pop("peft_config", None)
    own = {name: value for name, value in recipe.items() if name not in defaults} | dict(flags)
    if "resume" not in own:
        settings["resume"] = resumes(fields["resume_from_checkpoint"], (settings | own)["output_dir"])
    source = find_source(LongStrawConfig(**settings | own), None, with_weights=False)
    settings |= balancing(fields, source.config, "next_token" in spec.scopes, terminal.warn)
    if names := fields.without_effect():
        terminal.say(f"without effect on the result here: {', '.join(names)}")
    return settings | own


def _evident_objective(recipe: Mapping[str, Any]) -> str:
    """Return the one objective whose config has all of the recipe's fields that only some have."""
    by_objective = {}
    for name, spec in OBJECTIVES.items():
        if spec.trl_config:
            by_objective[name] = set(defaults_of(getattr(import_trl(), spec.trl_config)))
            if "rollouts" in spec.scopes:
                by_objective[name].update(("reward_funcs", "reward_model_name_or_path"))
    given = recipe.keys() & set().union(*by_objective.values())
    fitting = [name for name, known in by_objective.items() if given <= known]
    if len(fitting) != 1:
        raise UserError(
            f"This recipe of TRL's does not say what it is for. Give --objective: {', '.join(by_objective)}."
        )
    return fitting[0]


def _model(fields: Fields) -> Settings:
    if fields["model_revision"] not in (None, "main"):
        raise fields.refuse("model_revision", "Download that revision, and name its folder.")
    if fields["model_init_kwargs"]:
        raise fields.refuse("model_init_kwargs", "In a recipe, set dtype or config_overrides in its place.")
    settings: Settings = {"quantization": "nf4" if fields["load_in_4bit"] else None}
    if not fields["use_peft"]:
        return settings | {"lora_rank": 0}
    lora = {name: fields[name] for name in _LORA_FIELDS}
    lora |= {name: fields[f"lora_{name}"] for name in _PREFIXED_LORA_FIELDS}
    lora["target_modules"] = import_trl().ModelConfig(lora_target_modules=lora["target_modules"]).lora_target_modules
    return settings | {"peft_config": lora}


def _data(fields: Fields) -> Settings:
    if fields["push_to_hub"]:
        raise fields.refuse(
            "push_to_hub", "The command uploads nothing. Afterwards, upload what `longstraw export` writes."
        )
    settings: Settings = {}
    if name := fields["dataset_name"]:
        location = f"{name}:{fields['dataset_config']}" if fields["dataset_config"] else name
        settings["train_data"] = name if Path(name).is_file() else f"{location}@{fields['dataset_train_split']}"
        if evaluates(fields):
            settings["eval_data"] = f"{location}@{fields['dataset_test_split']}"
    rewards = list(filter(None, [fields["reward_model_name_or_path"]]))
    for reward in as_list(fields["reward_funcs"]) or ():
        if reward == "get_soft_overlong_punishment":
            raise fields.refuse("reward_funcs", f"{reward} needs arguments. Call it in a file, and name the result.")
        module, _, function = reward.rpartition(".")
        file = Path(*module.split(".")).with_suffix(".py") if module else None
        rewards.append(f"{file if file and file.is_file() else module or 'trl.rewards'}:{function}")
    return settings | ({"reward": rewards} if rewards else {})
