"""From the names that a user gives to the config, the weights, the adapter and the tokenizer that they mean."""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from longstraw.config.runs import is_run, read_json
from longstraw.config.settings import MODEL_ALIASES
from longstraw.errors import UserError, brief
from longstraw.models.load.checkpoints import choose_checkpoints, inner_folder, list_checkpoints
from longstraw.models.load.weight_files import SUFFIXES, find_weights

ADAPTER_CONFIG = "adapter_config.json"
BASE_CONFIG = "base_config"  # a folder: a config.json beside the adapter would make it look like a whole model
KEPT_BASE = "base"  # in a run or an export: the model under its adapter, if no other folder holds that
QUANTIZATION = "quantization.json"
PIPELINE_INDEX = "model_index.json"
EMA = "ema"  # in a checkpoint: the same model with the averaged weights

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Location:
    base: str  # a hub id, or a folder with config.json
    weights: Path | None = None  # a file or an index, if they are local
    adapter: Path | None = None

    @property
    def config(self) -> str:
        return str(self.adapter / BASE_CONFIG) if self.adapter and (self.adapter / BASE_CONFIG).is_dir() else self.base

    @property
    def tokenizer(self) -> str:
        """The one that was saved with the trained weights, if there is one."""
        folders = (folder for folder in (self.adapter, self.weights and self.weights.parent) if folder)
        return next((str(f) for f in folders if has_tokenizer(f)), self.base)


def is_adapter(folder: Path) -> bool:
    return _has(folder, ADAPTER_CONFIG)


def is_one_model(folder: Path) -> bool:
    return is_adapter(folder) or (_has(folder, "config.json") and _weights_if_clear(folder) is not None)


def is_kept_base(folder: Path) -> bool:
    return (
        folder.name == KEPT_BASE
        and _has(folder, "config.json")
        and (is_run(folder.parent) or is_adapter(folder.parent))
    )


def has_tokenizer(folder: Path) -> bool:
    return any(_has(folder, name) for name in _TOKENIZER_FILES)


def locate(name: str, setting: str = "model_name") -> str:
    """An absolute path, or else a hub id."""
    try:
        path = Path(name).expanduser()
        if path.exists() and not os.access(path, os.R_OK | (os.X_OK if path.is_dir() else 0)):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if path.exists():
            return str(path.absolute() if path.is_file() else path.resolve())
    except (OSError, RuntimeError) as error:
        raise UserError(f"{setting} {brief(name)} cannot be read: {getattr(error, 'strerror', error)}") from None
    if path.is_absolute() or name.startswith(".") or name.count("/") > 1 or path.suffix in SUFFIXES:
        raise UserError(f"{setting} {path} is not a folder or a file. Give one, or a hub id.")
    return MODEL_ALIASES.get(name, name)


def pinned(name: str, setting: str = "model_name") -> str:
    """As `locate`, but a run or a folder of checkpoints becomes the one that is its last at present."""
    found = locate(name, setting)
    path = Path(found)
    if path.is_file():
        return str(path.parent) if path.stem == "adapter_model" and is_adapter(path.parent) else found
    if not path.is_absolute() or (not is_run(path) and (is_adapter(path) or _has(path, "config.json"))):
        return found
    return str(
        choose_checkpoints(path, "last")[0].path if is_run(path) or list_checkpoints(path) else inner_folder(path)
    )


def fetched(name: str, setting: str = "model_name", must_be_local: bool = False) -> Path | str:
    """As `pinned`. A hub id stays one, unless it is an adapter's."""
    found = pinned(name, setting)
    return Path(found) if Path(found).is_absolute() else _from_hub(found, must_be_local)


def find_location(model_name: str | None, init_from: str | None) -> Location:
    if model_name is None and init_from is None:
        raise UserError("model_name is not set. Give a hub id or a folder with --model_name.")
    if model_name is None or init_from is None:
        return _whole(fetched(model_name or init_from or "", "model_name" if model_name else "init_from"))
    location, path = _whole(fetched(model_name)), fetched(init_from, "init_from", must_be_local=True)
    assert isinstance(path, Path)
    if is_adapter(path):  # the weights that were kept with it are as much part of it as its own
        return _whole(path) if _kept_base(path) else replace(location, adapter=path)
    weights = path if path.is_file() else find_weights(path)
    if weights is None:
        raise UserError(f"init_from {path} holds no weights.")
    return replace(location, weights=weights, adapter=None)


def named_base(adapter: Path) -> str | None:
    name = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
    return name if isinstance(name, str) and name else None


def _kept_base(adapter: Path) -> str | None:
    """Its run or export may have moved."""
    named = Path(named_base(adapter) or "")
    if not named.is_absolute() or named.name != KEPT_BASE:
        return None
    places = (folder / KEPT_BASE for folder in (adapter, *adapter.parents[:3], named.parent))
    return next((str(place) for place in places if is_kept_base(place)), None)


def _has(folder: Path, name: str) -> bool:
    return os.access(folder / name, os.F_OK)


def _from_hub(name: str, with_weights: bool) -> Path | str:
    from transformers.utils import cached_file

    if not with_weights:
        with suppress(Exception):  # whoever loads its config will say what is wrong
            cached_file(name, "config.json")
            return name
    try:
        from huggingface_hub import snapshot_download

        if not with_weights:
            cached_file(name, ADAPTER_CONFIG)
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.jinja", "adapter_model.bin"]))
    except Exception as error:  # the hub raises classes of its own
        if not with_weights:
            return name
        raise UserError(f"init_from {name} is no file or folder, nor on the hub: {str(error).strip()[:200]}") from error


def _whole(place: Path | str, is_base: bool = False) -> Location:
    if isinstance(place, str):
        return Location(place)
    if is_adapter(place):
        base, remedy = _kept_base(place) or named_base(place), "Give that as model_name, and the adapter as init_from."
        if is_base or base is None:
            raise UserError(f"The adapter {place} names no whole base model. {remedy}")
        try:
            found = fetched(base)
        except UserError:
            raise UserError(f"Cannot find {base}, the base model of the adapter {place}. {remedy}") from None
        return replace(_whole(found, is_base=True), adapter=place)
    folder = place.parent if place.is_file() else place
    if _has(folder, PIPELINE_INDEX):
        raise UserError(
            f"{folder} is a diffusers model, and no language model. To train it, set objective to diffusion."
        )
    if place.suffix == ".json" and not place.name.endswith(".index.json"):
        raise UserError(f"{place} is a config, and has no weights. To start from random ones, set init to random.")
    if not _has(folder, "config.json"):
        raise UserError(
            f"{folder} holds no config.json. Give a whole model as model_name, and other weights for it as init_from."
        )
    return Location(str(folder), place if place.is_file() else _weights_if_clear(folder))


def _weights_if_clear(folder: Path) -> Path | None:
    """A folder that is named only for its config may hold any number of checkpoints."""
    with suppress(UserError):
        return find_weights(folder)
    return None
