"""Resolving the names that a user gives to a model's config, weights, adapter and tokenizer."""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from longstraw.config.runs import is_run, read_json
from longstraw.config.settings import MODEL_ALIASES
from longstraw.config.shapes import AdapterShape
from longstraw.errors import UserError, brief
from longstraw.models.load.checkpoints import choose_checkpoints, inner_folder, list_checkpoints
from longstraw.models.load.weight_files import SUFFIXES, find_weights

ADAPTER_CONFIG = "adapter_config.json"
BASE_CONFIG = "base_config"  # a folder: a config.json beside the adapter would make it look like a whole model
# The subfolder of a run or an export that holds the model under its adapter, if no other folder holds that.
KEPT_BASE = "base"
QUANTIZATION = "quantization.json"
PIPELINE_INDEX = "model_index.json"
EMA = "ema"  # the subfolder of a checkpoint that holds the same model with the averaged weights

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Location:
    """Where a model's parts are stored."""

    base: str  # a hub id, or a folder with config.json
    weights: Path | None = None  # a file or an index, if they are local
    adapter: Path | None = None

    @property
    def config(self) -> str:
        """The hub id or folder of the config. One that was saved with the adapter comes first."""
        if self.adapter and (self.adapter / BASE_CONFIG).is_dir():
            return str(self.adapter / BASE_CONFIG)
        return self.base

    @property
    def tokenizer(self) -> str:
        """The hub id or folder of the tokenizer. One that was saved with the trained weights comes first."""
        if self.adapter and has_tokenizer(self.adapter):
            return str(self.adapter)
        if self.weights and has_tokenizer(self.weights.parent):
            return str(self.weights.parent)
        return self.base


def is_adapter(folder: Path) -> bool:
    """Return whether the folder holds a PEFT adapter."""
    return _has(folder, ADAPTER_CONFIG)


def is_one_model(folder: Path) -> bool:
    """Return whether the folder holds an adapter, or a config and exactly one set of weights."""
    return is_adapter(folder) or (_has(folder, "config.json") and _only_weights(folder) is not None)


def is_kept_base(folder: Path) -> bool:
    """Return whether the folder is the base model that a run or an export keeps for its adapter."""
    if folder.name != KEPT_BASE or not _has(folder, "config.json"):
        return False
    return is_run(folder.parent) or is_adapter(folder.parent)


def has_tokenizer(folder: Path) -> bool:
    """Return whether the folder holds a tokenizer's files."""
    return any(_has(folder, name) for name in _TOKENIZER_FILES)


def locate(name: str, setting: str = "model_name") -> str:
    """Return the absolute path that `name` means, or else its hub id. Errors name the `setting` that gave it."""
    try:
        path = Path(name).expanduser()
        if path.exists():
            needed_access = os.R_OK | os.X_OK if path.is_dir() else os.R_OK
            if not os.access(path, needed_access):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            return str(path.absolute() if path.is_file() else path.resolve())
    except (OSError, RuntimeError) as error:
        raise UserError(f"{setting} {brief(name)} cannot be read: {getattr(error, 'strerror', error)}") from None
    if path.is_absolute() or name.startswith(".") or name.count("/") > 1 or path.suffix in SUFFIXES:
        raise UserError(f"{setting} {path} is not a folder or a file. Give one, or a hub id.")
    return MODEL_ALIASES.get(name, name)


def locate_model(name: str, setting: str = "model_name") -> str:
    """Return what `locate` does, except that a run or a folder of checkpoints becomes its present last checkpoint."""
    found = locate(name, setting)
    path = Path(found)
    if path.is_file():
        return str(path.parent) if path.stem == "adapter_model" and is_adapter(path.parent) else found
    if not path.is_absolute():  # it is a hub id
        return found
    if not is_run(path) and (is_adapter(path) or _has(path, "config.json")):
        return found
    if is_run(path) or list_checkpoints(path):
        (last,) = choose_checkpoints(path, "last")
        return str(last.path)
    return str(inner_folder(path))


def fetched(name: str, setting: str = "model_name", must_be_local: bool = False) -> Path | str:
    """Return the model's local path, or its hub id. An adapter on the hub is downloaded, as is any that must be."""
    found = locate_model(name, setting)
    if Path(found).is_absolute():
        return Path(found)
    if not must_be_local:
        return _hub_id_or_adapter(found)
    try:
        return _download(found)
    except Exception as error:  # the hub raises classes of its own
        cause = str(error).strip()[:200]
        raise UserError(f"init_from {found} is no file or folder, nor on the hub: {cause}") from error


def find_location(model_name: str | None, init_from: str | None) -> Location:
    """Return where the model's parts are. `init_from` gives other weights, or an adapter, for `model_name`."""
    if model_name is None and init_from is None:
        raise UserError("model_name is not set. Give a hub id or a folder with --model_name.")
    if model_name is None or init_from is None:
        setting = "model_name" if model_name else "init_from"
        return _location_of(fetched(model_name or init_from or "", setting))
    location = _location_of(fetched(model_name))
    path = fetched(init_from, "init_from", must_be_local=True)
    assert isinstance(path, Path)
    if is_adapter(path):  # the weights that were kept with it are as much part of it as its own
        return _location_of(path) if _kept_base(path) else replace(location, adapter=path)
    weights = path if path.is_file() else find_weights(path)
    if weights is None:
        raise UserError(f"init_from {path} holds no weights.")
    return replace(location, weights=weights, adapter=None)


def named_base(adapter: Path) -> str | None:
    """Return the base model that the adapter's config names, if it names one."""
    name = read_json(adapter / ADAPTER_CONFIG, AdapterShape).get("base_model_name_or_path")
    return name if isinstance(name, str) and name else None


def _kept_base(adapter: Path) -> str | None:
    """Return the base model that was kept with the adapter, if one was. Their run or export may have moved since."""
    named = Path(named_base(adapter) or "")
    if not named.is_absolute() or named.name != KEPT_BASE:
        return None
    for folder in (adapter, *adapter.parents[:3], named.parent):
        if is_kept_base(folder / KEPT_BASE):
            return str(folder / KEPT_BASE)
    return None


def _has(folder: Path, name: str) -> bool:
    return os.access(folder / name, os.F_OK)


def _hub_id_or_adapter(hub_id: str) -> Path | str:
    """Download the repository if it is an adapter's. Whoever loads the config of any other says what is wrong."""
    from transformers.utils import cached_file

    with suppress(Exception):
        cached_file(hub_id, "config.json")
        return hub_id
    with suppress(Exception):
        cached_file(hub_id, ADAPTER_CONFIG)
        return _download(hub_id)
    return hub_id


def _download(hub_id: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.safetensors", "*.jinja", "adapter_model.bin"]))


def _location_of(model: Path | str, is_base: bool = False) -> Location:
    """Return the parts of a model that one name gives in full. An adapter's base is looked up."""
    if isinstance(model, str):
        return Location(model)
    if is_adapter(model):
        base = _kept_base(model) or named_base(model)
        remedy = "Give that as model_name, and the adapter as init_from."
        if is_base or base is None:
            raise UserError(f"The adapter {model} names no whole base model. {remedy}")
        try:
            found = fetched(base)
        except UserError:
            raise UserError(f"Cannot find {base}, the base model of the adapter {model}. {remedy}") from None
        return replace(_location_of(found, is_base=True), adapter=model)
    folder = model.parent if model.is_file() else model
    if _has(folder, PIPELINE_INDEX):
        raise UserError(
            f"{folder} is a diffusers model, and no language model. To train it, set objective to diffusion."
        )
    if model.suffix == ".json" and not model.name.endswith(".index.json"):
        raise UserError(f"{model} is a config, and has no weights. To start from random ones, set init to random.")
    if not _has(folder, "config.json"):
        raise UserError(
            f"{folder} holds no config.json. Give a whole model as model_name, and other weights for it as init_from."
        )
    return Location(str(folder), model if model.is_file() else _only_weights(folder))


def _only_weights(folder: Path) -> Path | None:
    """Return the folder's one set of weights, or None. A folder that is named only for its config may hold several."""
    with suppress(UserError):
        return find_weights(folder)
    return None
