"""What RUN_OR_MODEL and `--checkpoint` name, and the settings that come with it."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from longstraw.config.files import read_settings
from longstraw.config.runs import inherited_settings, is_run
from longstraw.config.settings import MODEL_ALIASES, LongStrawConfig
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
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

_START = ("model_name", "init_from")
_OF_THE_OBJECTIVE = settings_with(Trait.OBJECTIVE_DATA)


@dataclass(frozen=True)
class Candidate:
    name: str
    step: int | None
    config: LongStrawConfig  # names this model


@dataclass(frozen=True)
class Target:
    config: LongStrawConfig
    candidates: list[Candidate]
    folder: Path | None  # if it is a run, or holds checkpoints
    trained_with: Mapping[str, Any]  # a run's own settings, or none

    @classmethod
    def find(cls, name: str | os.PathLike[str], checkpoint: str | None, settings: Mapping[str, Any]) -> Self:
        place = locate(os.fspath(name), "The run or model")
        path = Path(place)
        own = inherited_settings(path) if is_run(path) else {}
        config = LongStrawConfig(**{**_inherited(own, settings), **settings})
        # The file that a run was trained with may be given again, and then names no other model.
        config = config.updated({key: own.get(key) for key in _START if _began_from(own, getattr(config, key))})
        if config.init_from and config.init_from != own.get("init_from"):  # the weights to score, in that model
            if own:
                raise UserError(f"init_from and {place} both name weights. Give a model beside init_from.")
            others = {key: value for key, value in settings.items() if key != "init_from"}
            return cls.find(config.init_from, checkpoint, {**others, "model_name": place})

        has_choices = path.is_absolute() and bool(list_checkpoints(path))
        is_folder = bool(own) or (has_choices and bool(checkpoint or not is_one_model(path)))
        if checkpoint and not is_folder and checkpoint.lower() not in ("last", "all"):
            raise UserError(f"{place} is one model, and has no checkpoints to choose from.")
        chosen = (
            choose_checkpoints(path, checkpoint or "last")
            if is_folder
            else [Checkpoint(path.name, Path(fetched(place)), None)]
        )
        # A run's checkpoints are whole, and name their own base model unless the user names another.
        donor = None if config.model_name == own.get("model_name") else config.model_name
        strict = config.updated({"allow_partial_load": settings.get("allow_partial_load", False)})
        folder = path if is_folder else None
        paths = [_averaged(each.path) if config.use_ema else each.path for each in chosen]
        candidates = [
            Candidate(each.name, each.step, _naming(strict, own_path, donor, folder))
            for each, own_path in zip(chosen, paths, strict=True)
        ]
        return cls(config, candidates, folder, own)

    def only(self) -> Candidate:
        if len(self.candidates) > 1:
            raise UserError(f"That names {len(self.candidates)} checkpoints. Give best, last, a step or a name.")
        return self.candidates[0]

    def base(self) -> Candidate | None:
        """What training began from, unless that was random."""
        if self.trained_with and self.folder and read_settings(self.folder / "config.yaml").get("init") == "random":
            return None
        config = self.config.updated(self._start_of_run() if self.trained_with else self._under_adapter())
        is_itself = not config.init_from and all(
            not each.config.init_from and _is_same(each.config.model_name, config.model_name)
            for each in self.candidates
        )
        return Candidate("base", 0, config) if config.model_name and not is_itself else None

    def split_seed(self) -> int:
        """By another seed than the run's, the held-out rows would be ones that it was trained on."""
        config, own = self.config, self.trained_with
        if not config.eval_fraction or not _is_same(config.train_data, own.get("train_data")):
            return config.seed
        if config.eval_fraction > (held_out := own.get("eval_fraction") or 0):
            raise UserError(
                f"eval_fraction is {config.eval_fraction}, but the run held out {held_out} of that data and trained "
                "on the rest. Give eval_data instead."
            )
        return own.get("seed", config.seed)

    def _start_of_run(self) -> dict[str, Any]:
        """The run's copies of its tokenizer and of a script's weights, as the originals may have changed."""
        assert self.folder is not None
        config, found = self.config, dict[str, Any]()
        saved = (each.path for each in reversed(list_checkpoints(self.folder)) if has_tokenizer(each.path))
        is_own = all(getattr(config, key) == self.trained_with.get(key) for key in _START)
        if is_own and not config.tokenizer_name:
            found["tokenizer_name"] = next(saved, None)
        start, kept = Path(config.init_from or config.model_name or ""), self.folder / KEPT_BASE
        if is_own and is_kept_base(kept) and start.is_absolute() and not is_adapter(start):
            found |= {"model_name": kept, "init_from": None}
        return found

    def _under_adapter(self) -> dict[str, Any]:
        """Its base model, with the positions and the quantization that it has there."""
        for candidate in reversed(self.candidates) if self.config.is_causal else ():
            with suppress(UserError):  # a broken one is reported when it is scored
                source = find_source(candidate.config, None, with_weights=False)
                if source.location is None or source.adapter is None:
                    break
                location, settled = source.location, source.settled(candidate.config)
                found = {"max_context_length": settled.max_context_length, "quantization": settled.quantization}
                if self.config.model_name:
                    return found
                is_bare = Path(location.base).is_absolute() and not has_tokenizer(Path(location.base))
                tokenizer = self.config.tokenizer_name or (location.tokenizer if is_bare else None)
                return {**found, "model_name": location.weights or location.base, "tokenizer_name": tokenizer}
        return {}


def _inherited(own: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(own)
    if "eval_data" in settings:
        found.pop("eval_fraction", None)
    if str(settings.get("objective", own.get("objective"))).lower() != own.get("objective"):
        found = {name: value for name, value in found.items() if name not in _OF_THE_OBJECTIVE}
    if "reward" in settings:
        found.pop("reward_weights", None)
    found["min_completion_length"] = min(
        found.get("min_completion_length", 0), _whole(settings.get("max_completion_length"))
    )
    return found


def _averaged(path: Path) -> Path:
    if path.name != EMA and not (path / EMA).is_dir():
        raise UserError(f"use_ema is true, but {path} has no average of its weights. Train with ema_decay.")
    return path if path.name == EMA else path / EMA


def _whole(value: Any) -> float:
    return int(value) if str(value).isdecimal() and len(str(value)) < 18 else float("inf")


def _began_from(own: Mapping[str, Any], name: str | None) -> bool:
    """A run records the checkpoint that it took from a folder of them."""
    starts = [start for key in _START if (start := own.get(key))]
    return name is not None and any(_place(start).is_relative_to(_place(name)) for start in starts)


def _is_same(name: str | None, other: str | None) -> bool:
    return name is not None and other is not None and _place(name) == _place(other)


def _place(name: str) -> Path:
    """For comparing names, of which either may be gone."""
    return Path(MODEL_ALIASES.get(name, name)).expanduser().resolve()


def _naming(config: LongStrawConfig, path: Path, donor: str | None, folder: Path | None) -> LongStrawConfig:
    """A checkpoint that has its own config needs no other model, but for a tokenizer if it has none."""
    is_whole = not path.is_absolute() or (is_one_model(path) and not is_adapter(path))
    if donor and not is_whole:
        return config.updated({"model_name": donor, "init_from": path})
    names: dict[str, Any] = {"model_name": path, "init_from": None}
    if is_whole and path.is_absolute() and not has_tokenizer(path) and not config.tokenizer_name:
        names["tokenizer_name"] = folder if folder and has_tokenizer(folder) else donor
    return config.updated(names)
