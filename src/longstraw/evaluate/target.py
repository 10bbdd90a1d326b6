"""Finding the models that RUN_OR_MODEL and `--checkpoint` name, and the settings that come with them."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from longstraw.config.files import read_settings
from longstraw.config.runs import inherited_settings, is_run, read_json
from longstraw.config.settings import MODEL_ALIASES, LongStrawConfig
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.config.validators import as_list
from longstraw.errors import UserError
from longstraw.models.load.checkpoints import Checkpoint, choose_checkpoints, list_checkpoints
from longstraw.models.load.locating import (
    EMA,
    KEPT_BASE,
    fetched,
    has_tokenizer,
    is_adapter,
    is_kept_base,
    is_one_model,
    locate,
)
from longstraw.models.load.source import find_source

SAMPLING = frozenset(settings_with(Trait.SAMPLING))

_STARTING_WEIGHTS = ("model_name", "init_from")
_OF_THE_OBJECTIVE = settings_with(Trait.OBJECTIVE_DATA)


@dataclass(frozen=True)
class Candidate:
    """One model to use."""

    name: str
    step: int | None
    config: LongStrawConfig  # names this model


@dataclass(frozen=True)
class Target:
    """A run, a folder of checkpoints or a single model, with the checkpoints that were chosen from it."""

    config: LongStrawConfig
    candidates: list[Candidate]
    folder: Path | None  # None unless the target is a run or a folder of checkpoints
    trained_with: Mapping[str, Any]  # a run's own settings, or none

    @classmethod
    def find(cls, name: str | os.PathLike[str], checkpoint: str | int | None, settings: Mapping[str, Any]) -> Self:
        """Find the run or model that `name` names. `settings` override those that a run was trained with."""
        if checkpoint is not None:
            checkpoint = str(checkpoint)
        location = locate(os.fspath(name), "The run or model")
        path = Path(location)
        own = inherited_settings(path) if is_run(path) else {}
        config = LongStrawConfig(**{**_inherited(own, settings), **settings})
        # The file that a run was trained with may be given again, and then names no other model.
        repeated = [key for key in _STARTING_WEIGHTS if _began_from(own, getattr(config, key))]
        config = config.updated({key: own.get(key) for key in repeated})
        if config.init_from and config.init_from != own.get("init_from"):  # the weights to score, in that model
            if own:
                raise UserError(f"init_from and {location} both name weights. Give a model beside init_from.")
            others = {key: value for key, value in settings.items() if key != "init_from"}
            return cls.find(config.init_from, checkpoint, {**others, "model_name": location})

        has_choices = path.is_absolute() and bool(list_checkpoints(path))
        is_folder = bool(own) or (has_choices and bool(checkpoint or not is_one_model(path)))
        if checkpoint and not is_folder and checkpoint.lower() not in ("last", "all"):
            raise UserError(f"{location} is one model, and has no checkpoints to choose from.")
        if is_folder:
            folder = path
            chosen = choose_checkpoints(path, checkpoint or "last")
        else:
            folder = None
            chosen = [Checkpoint(path.name, Path(fetched(location)), None)]

        # A run's checkpoints are whole, and name their own base model unless the user names another.
        other_model = None if config.model_name == own.get("model_name") else config.model_name
        strict = config.updated({"allow_partial_load": settings.get("allow_partial_load", False)})
        candidates = []
        for each in chosen:
            weights = _ema_folder(each.path) if config.use_ema else each.path
            candidates.append(Candidate(each.name, each.step, _with_weights(strict, weights, other_model, folder)))
        return cls(config, candidates, folder, own)

    def only(self) -> Candidate:
        """Return the one chosen model, or raise if there are several."""
        if len(self.candidates) > 1:
            raise UserError(f"That names {len(self.candidates)} checkpoints. Give best, last, a step or a name.")
        return self.candidates[0]

    def base(self) -> Candidate | None:
        """Return the model that training began from, unless it was random or is the only one chosen."""
        if self.trained_with and self.folder and read_settings(self.folder / "config.yaml").get("init") == "random":
            return None
        config = self.config.updated(self._start_of_run() if self.trained_with else self._under_adapter())
        if not config.model_name or all(_is_same_model(each.config, config) for each in self.candidates):
            return None
        return Candidate("base", 0, config)

    def with_reference(self) -> Self:
        """Return the target with the reference model that it was trained against, if its checkpoints lack that."""
        config = self.config
        if config.sync_ref_model and not config.ref_model_name:
            raise UserError(
                "The run's reference model moved as it trained. Give one to score against, as ref_model_name."
            )
        has_adapters = all(
            is_adapter(Path(each.config.init_from or each.config.model_name or "")) for each in self.candidates
        )
        if config.ref_model_name or (has_adapters and not (self.trained_with and config.reference_adapter)):
            changes: dict[str, Any] = {"reference_adapter": False}
        elif (base := self.base()) and not base.config.init_from and self._began_as_stored():
            changes = {"ref_model_name": base.config.model_name}
        else:
            raise UserError(
                f"The loss of {config.objective} needs the model that training began from. Give it as ref_model_name."
            )
        candidates = [replace(each, config=each.config.updated(changes)) for each in self.candidates]
        return replace(self, config=config.updated(changes), candidates=candidates)

    def split_seed(self) -> int:
        """Return the seed that holds out rows. By any but the run's own, they would be rows that it was trained on."""
        config = self.config
        own = self.trained_with
        if not config.eval_fraction or not _is_same_data(config.train_data, own.get("train_data")):
            return config.seed
        held_out = own.get("eval_fraction") or 0
        if config.eval_fraction > held_out:
            raise UserError(
                f"eval_fraction is {config.eval_fraction}, but the run held out {held_out} of that data and trained "
                "on the rest. Give eval_data instead."
            )
        return own.get("seed", config.seed)

    def _began_as_stored(self) -> bool:
        if not (self.trained_with and self.folder):
            return True
        was_in_memory = read_json(self.folder / "run.json").get("model_was_loaded")
        return not (was_in_memory or read_settings(self.folder / "config.yaml").get("config_overrides"))

    def _start_of_run(self) -> dict[str, Any]:
        """Return settings for the run's own copies of its tokenizer and base, as the originals may have changed."""
        assert self.folder is not None
        config = self.config
        found: dict[str, Any] = {}
        saved = (each.path for each in reversed(list_checkpoints(self.folder)) if has_tokenizer(each.path))
        is_own = all(getattr(config, key) == self.trained_with.get(key) for key in _STARTING_WEIGHTS)
        if is_own and not config.tokenizer_name:
            found["tokenizer_name"] = next(saved, None)
        start = Path(config.init_from or config.model_name or "")
        kept = self.folder / KEPT_BASE
        if is_own and is_kept_base(kept) and start.is_absolute() and not is_adapter(start):
            found |= {"model_name": kept, "init_from": None}
        return found

    def _under_adapter(self) -> dict[str, Any]:
        """Return settings for an adapter's base model, with the context length and quantization that it has there."""
        if not self.config.objective_spec.model.uses_engine:
            return {}
        for candidate in reversed(self.candidates):
            with suppress(UserError):  # a broken one is reported when it is scored
                source = find_source(candidate.config, None, with_weights=False)
                if source.location is None or source.adapter is None:
                    break
                location = source.location
                settled = source.settled(candidate.config)
                found = {"max_context_length": settled.max_context_length, "quantization": settled.quantization}
                if self.config.model_name:
                    return found
                is_bare = Path(location.base).is_absolute() and not has_tokenizer(Path(location.base))
                tokenizer = self.config.tokenizer_name or (location.tokenizer if is_bare else None)
                return {**found, "model_name": location.weights or location.base, "tokenizer_name": tokenizer}
        return {}


def _inherited(own: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's `own` settings, without those that would contradict the given `settings`."""
    found = dict(own)
    if "eval_data" in settings:
        found.pop("eval_fraction", None)
    if str(settings.get("objective", own.get("objective"))).lower() != own.get("objective"):
        found = {name: value for name, value in found.items() if name not in _OF_THE_OBJECTIVE}
    if "reward" in settings:
        found.pop("reward_weights", None)
        found.pop("best_of_rewards", None)
    longest = _count_or_infinity(settings.get("max_completion_length"))
    found["min_completion_length"] = min(found.get("min_completion_length", 0), longest)
    return found


def _ema_folder(path: Path) -> Path:
    if path.name != EMA and not (path / EMA).is_dir():
        raise UserError(f"use_ema is true, but {path} has no average of its weights. Train with ema_decay.")
    return path if path.name == EMA else path / EMA


def _count_or_infinity(value: Any) -> float:
    """Read a setting that has not been validated yet."""
    return int(value) if str(value).isdecimal() and len(str(value)) < 18 else float("inf")


def _began_from(own: Mapping[str, Any], name: str | None) -> bool:
    """Return whether a run began from `name`. Given a folder of checkpoints, a run records the one that it took."""
    starts = [own[key] for key in _STARTING_WEIGHTS if own.get(key)]
    return name is not None and any(_resolved(start).is_relative_to(_resolved(name)) for start in starts)


def _is_same_model(one: LongStrawConfig, other: LongStrawConfig) -> bool:
    return not one.init_from and not other.init_from and _is_same(one.model_name, other.model_name)


def _is_same_data(one: str | list[str] | None, other: str | list[str] | None) -> bool:
    names, other_names = as_list(one) or [], as_list(other) or []
    return len(names) == len(other_names) > 0 and all(map(_is_same, names, other_names))


def _is_same(name: str | None, other: str | None) -> bool:
    return name is not None and other is not None and _resolved(name) == _resolved(other)


def _resolved(name: str) -> Path:
    """Return a form in which two names can be compared, even if their folders are gone."""
    return Path(MODEL_ALIASES.get(name, name)).expanduser().resolve()


def _with_weights(config: LongStrawConfig, path: Path, other_model: str | None, folder: Path | None) -> LongStrawConfig:
    """Return settings that load the checkpoint at `path`. With its own config, it may need only a tokenizer."""
    is_whole = not path.is_absolute() or (is_one_model(path) and not is_adapter(path))
    if other_model and not is_whole:
        return config.updated({"model_name": other_model, "init_from": path})
    names: dict[str, Any] = {"model_name": path, "init_from": None}
    if is_whole and path.is_absolute() and not has_tokenizer(path) and not config.tokenizer_name:
        names["tokenizer_name"] = folder if folder and has_tokenizer(folder) else other_model
    return config.updated(names)
