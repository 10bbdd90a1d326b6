"""Reading named tensors from the files that training scripts write. They stay mapped, and take no memory yet."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from longstraw.config.runs import read_json
from longstraw.errors import UserError, brief

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
STOCK_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")

State = dict[str, Tensor]

_NESTED_UNDER = ("model", "state_dict", "model_state_dict", "module")
_TRAINING_STATE = re.compile(
    r"(?i)optim(?:i[sz]ers?)?(?![a-z])|scheduler|rng_state|random_states|training_args|scaler|extra_state|^data\."
)
_OF_ONE_RANK = re.compile(r"(?:world_size_\d+|[mtp]p)_rank_\d")  # verl's, DeepSpeed's and Megatron's
# What scripts keep beside their weights. None of it is needed, so none of it is built.
_IGNORED_CLASSES = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|pathlib\.[\w.]*Path|datetime\.\w+|numpy\.[\w.]+"
    r"|torch\.torch_version\.TorchVersion"
)


class UnreadableWeights(UserError):
    """A file is missing, cut short, or not of its format."""


class _Ignored:
    """Stands in, while a file is unpickled, for an object that is not needed."""

    def __init__(self, *_arguments: Any) -> None: ...

    def __setstate__(self, _state: Any) -> None: ...


def is_training_state(path: Path) -> bool:
    """Return whether the file's name says that it holds an optimizer's or a scheduler's state, or the like."""
    return bool(_TRAINING_STATE.search(path.name))


def is_shard(path: Path) -> bool:
    """Return whether the file holds only a part of a model's weights."""
    if re.search(r"\d-of-\d", path.name) or _OF_ONE_RANK.search(path.name):
        return True
    return any(path in _shards(index) for index in path.parent.glob("*.index.json"))


def find_weights(folder: Path) -> Path | None:
    """Return the one file, or index of shards, that holds the folder's weights, or None if it has none."""
    for name in STOCK_FILES:
        if (folder / name).is_file():
            return folder / name
    files = [file for file in sorted(folder.glob("*")) if file.suffix in SUFFIXES and not is_training_state(file)]
    found = sorted(folder.glob("*.index.json")) or files
    if sum(bool(_OF_ONE_RANK.search(file.name)) for file in found) > 1:
        raise UserError(f"{folder} holds one shard for each rank. Merge them with the trainer that wrote them.")
    if len(found) > 1:
        raise UserError(
            f"{folder} holds several sets of weights, such as {found[0].name} and {found[1].name}. Name one."
        )
    return found[0] if found else None


def read_state(path: Path) -> tuple[State, str | None]:
    """Return the tensors of a file or an index, and the key that they were nested under, if any."""
    files = _shards(path) if path.name.endswith(".index.json") else [path]
    state: State = {}
    nested_under = None
    for file in files:
        tensors, key = _read_file(file)
        state.update(tensors)
        nested_under = nested_under or key
    return state, nested_under


def _shards(index: Path) -> list[Path]:
    """Return the files that an index names."""
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{index} has no 'weight_map' from each weight's name to its file.")
    if outside := [name for name in names.values() if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise UserError(f"{index} names {brief(outside[0])}, which is outside its folder.")
    return [index.parent / name for name in sorted(set(names.values()))]


def _read_file(path: Path) -> tuple[State, str | None]:
    try:
        content = load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    except UserError:
        raise
    except Exception as error:  # safetensors, pickle and zip each raise classes of their own
        cause = "it is not a file of plain tensors" if isinstance(error, pickle.UnpicklingError) else str(error)
        raise UnreadableWeights(
            f"Cannot read the weights in {path}: {cause.strip()[:200] or 'it is cut short'}."
        ) from error
    nested_under = None
    while isinstance(content, Mapping) and (key := _nesting_key(content)):
        content = content[key]
        nested_under = key
    found = f"a {type(content).__name__}"
    if isinstance(content, Mapping):
        state = {}
        for name, value in content.items():
            if isinstance(name, str) and isinstance(value, Tensor):
                state[name] = value.detach()
        if state:
            return state, nested_under
        found = f"the keys {brief(list(content))}"
    raise UserError(f"{path} holds {found}, and no weights: neither at its top nor under {', '.join(_NESTED_UNDER)}.")


def _nesting_key(content: Mapping[Any, Any]) -> str | None:
    return next((key for key in _NESTED_UNDER if isinstance(content.get(key), Mapping)), None)


def _unpickle(path: Path) -> Any:
    """Load a file of `torch.save` without running any code from it."""
    is_zip = zipfile.is_zipfile(path)
    classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    if unsafe := [name for name in classes if not _IGNORED_CLASSES.fullmatch(name)]:
        raise UserError(
            f"{path} holds Python objects ({', '.join(sorted(unsafe)[:3])}), and loading those could run code. "
            "Save the model's state_dict() alone."
        )
    with torch.serialization.safe_globals([(_Ignored, name) for name in classes]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
