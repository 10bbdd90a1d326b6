"""A run's identity: its settings, and digests of its data and its model. A resumed run must have the same."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from longstraw.compat.pretrained import NAME_OR_PATH_KEY
from longstraw.config.settings import LongStrawConfig
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.config.validators import as_list
from longstraw.data.digests import digest
from longstraw.data.tables.find import FROM_PYTHON
from longstraw.errors import brief
from longstraw.objectives.inputs import Inputs
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.shards import is_shard, local_tensor
from longstraw.records.output import as_json

Identity = dict[str, Any]

_MAY_CHANGE = settings_with(Trait.MAY_CHANGE_ON_RESUME)
_NAMING_CODE = ("reward", *settings_with(Trait.HARNESS))
_NOT_OF_THE_MODEL = (NAME_OR_PATH_KEY, "transformers_version", "dtype", "use_cache", "architectures")
_MOST_BLOCKS = 4096  # a data set's rows are divided into blocks, and each block has one digest
_NUMBERS_AT_ONCE = 2**20
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16}


def identity_of_inputs(inputs: Inputs) -> Identity:
    """Return the part of the identity that is known before the weights load."""
    data = {}
    for name, examples in _named_sets(inputs).items():
        data[name] = {"rows": len(examples), "blocks": _block_digests(examples)}
    return {
        "settings": inputs.config.model_dump(mode="json"),
        "data": data,
        "model_config": dict(_flattened(as_json(inputs.model_spec.source.facts))),
    }


def identity_of_weights(model: Any, world_group: RankGroup) -> Identity:
    """Return the digests of the model's weights. All ranks must call this together."""
    weights = {}
    for name, weight in model.named_parameters():
        # A new adapter's A matrices are random, but they change nothing while its B matrices are zero.
        if not (".lora_A." in name and weight.requires_grad):
            weights[name] = weight
    local_checksums = {name: checksum(local_tensor(weight)) for name, weight in weights.items() if is_shard(weight)}
    checksums_by_rank = world_group.all_gather_json(local_checksums)

    frozen, trained = {}, {}
    for name, weight in weights.items():
        total = sum(checksums[name] for checksums in checksums_by_rank) if is_shard(weight) else checksum(weight)
        if weight.requires_grad:
            trained[name] = (tuple(weight.shape), total)
        else:
            frozen[name] = (tuple(weight.shape), total)
    return {
        "has_adapter": isinstance(model, PeftModel),
        "frozen_weights": digest(frozen),
        "first_weights": digest(trained),
    }


def digests_for_snapshots(identity: Identity, run_id: str) -> dict[str, Any]:
    """Return what a snapshot records of the run that it belongs to."""
    ignored = {*_MAY_CHANGE, *_NAMING_CODE}
    settings = {name: value for name, value in identity["settings"].items() if name not in ignored}
    digests = {"data": digest(identity["data"]), "settings": digest(settings, identity["model_config"])}
    return {"run": run_id, "frozen_weights": identity["frozen_weights"], **digests}


def differences(old: Identity, new: Identity, inputs: Inputs) -> Iterator[str]:
    """Describe each difference that would alter the run. Parts that `new` does not have yet are not compared."""
    # A setting that did not exist when the run began counts as having had its default.
    old_settings = {**LongStrawConfig().model_dump(mode="json"), **old["settings"]}
    new_settings = new["settings"]
    for name, value in new_settings.items():
        # A stream's first faulty row ends the run, so no step that is done has met one.
        is_mended = inputs.is_streamed and name in ("bad_rows", "overlong") and old_settings[name] == "error"
        if name not in _MAY_CHANGE and not is_mended and not _is_same_setting(name, old_settings[name], value):
            yield f"{name} was {brief(old_settings[name])} and is {brief(value)}"

    yield from _data_differences(old["data"], new["data"], inputs)

    for key, value in new["model_config"].items():
        old_value = old["model_config"].get(key, value)
        if value != old_value:
            yield f"the model's {key} was {brief(old_value)} and is {brief(value)}"
    if "end_tokens" in new and new["end_tokens"] != old["end_tokens"]:
        yield f"the end tokens were {brief(old['end_tokens'])} and are {brief(new['end_tokens'])}"
    if any(part in new and new[part] != old[part] for part in ("frozen_weights", "first_weights")):
        old_source, new_source = _source_of_weights(old_settings), _source_of_weights(new_settings)
        yield f"the weights of {new_source} are not those that the run began from, in {old_source}"


def _source_of_weights(settings: Mapping[str, Any]) -> str:
    return settings["init_from"] or settings["model_name"] or "a model"


def _is_same_setting(name: str, old: Any, new: Any) -> bool:
    if name not in _NAMING_CODE:
        return old == new
    old_entries, new_entries = as_list(old) or [], as_list(new) or []
    return len(old_entries) == len(new_entries) and all(map(_is_same_code, old_entries, new_entries))


def _is_same_code(old: str, new: str) -> bool:
    """Return whether two entries of a setting such as `reward` name the same function.

    Its file may move, and a function of one name may come from a file once and from Python once.
    """
    if FROM_PYTHON in (old.partition(":")[0], new.partition(":")[0]):
        return old.rpartition(":")[2] == new.rpartition(":")[2]
    return Path(old).name == Path(new).name


def _named_sets(inputs: Inputs) -> dict[str, Any]:
    sets = {} if inputs.is_streamed else {"train_data": inputs.train}  # a stream is compared as it is read
    for name, examples in inputs.evals.items():
        sets[f"eval_data {name}"] = examples
    return sets


def _rows_per_block(rows: int) -> int:
    return max(1, math.ceil(rows / _MOST_BLOCKS))


def _block_digests(examples: Any) -> list[str]:
    size = _rows_per_block(len(examples))
    row_digests = examples.digests.astype("<i8")
    blocks = (row_digests[start : start + size] for start in range(0, len(row_digests), size))
    return [hashlib.sha256(block.tobytes()).hexdigest()[:16] for block in blocks]


def _data_differences(old: Mapping[str, Any], new: Mapping[str, Any], inputs: Inputs) -> Iterator[str]:
    if old.keys() != new.keys():
        yield f"the data sets were {', '.join(old)} and are {', '.join(new)} (they are known by their names)"
        return
    for name, examples in _named_sets(inputs).items():
        if old[name]["rows"] != len(examples):
            yield f"{name} had {old[name]['rows']:,} rows and has {len(examples):,}"
            continue
        size = _rows_per_block(len(examples))
        for block, (old_digest, new_digest) in enumerate(zip(old[name]["blocks"], new[name]["blocks"], strict=False)):
            if old_digest != new_digest:
                first_row = examples.source(block * size)
                where = f"at {first_row}" if size == 1 else f"in the {size:,} rows from {first_row}"
                yield f"{name} has other tokens or columns, first {where}"
                break


def _flattened(model_config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values of a nested config under dotted keys, without those that do not describe the model."""
    for key, value in model_config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key not in _NOT_OF_THE_MODEL:
            yield prefix + key, value


def checksum(weight: torch.Tensor) -> int:
    """Sum a weight's bits as integers. That is exact on every device, and needs no copy to the host."""
    integers = weight.data.reshape(-1).view(_INTEGER_OF_SIZE.get(weight.element_size(), torch.int32))
    sums = [part.sum(dtype=torch.int64) for part in integers.split(_NUMBERS_AT_ONCE)]
    return int(torch.stack(sums).sum())
