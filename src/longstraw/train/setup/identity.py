"""What makes a run the run that it is: its settings, data and model. A resumed one must have the same."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from longstraw.compat.pretrained import NAME_OR_PATH_KEY
from longstraw.config.settings import LongStrawConfig
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.data.digests import digest
from longstraw.data.tables.find import FROM_PYTHON
from longstraw.errors import brief
from longstraw.objectives.inputs import Inputs
from longstraw.parallel.groups import RankGroup
from longstraw.parallel.shards import is_shard, local_tensor
from longstraw.records.output import as_json

Identity = dict[str, Any]

_MAY_CHANGE = settings_with(Trait.MAY_CHANGE_ON_RESUME)
_NOT_OF_THE_MODEL = (NAME_OR_PATH_KEY, "transformers_version", "dtype", "use_cache", "architectures")
_MOST_BLOCKS = 4096  # of rows, each with its digest
_NUMBERS_AT_ONCE = 2**20


def identity_of_inputs(config: LongStrawConfig, inputs: Inputs) -> Identity:
    """What is known before the weights load."""
    return {
        "settings": config.model_dump(mode="json"),
        "data": {
            name: {"rows": len(examples), "blocks": _blocks(examples)} for name, examples in _sets(inputs).items()
        },
        "model_config": dict(_flattened(as_json(inputs.model_spec.source.facts))),
    }


def identity_of_weights(model: Any, world_group: RankGroup) -> Identity:
    """LoRA's random matrices are left out if they are trained: beside a partner of zeros they change nothing."""
    named = [
        (name, weight) for name, weight in model.named_parameters() if not (".lora_A." in name and weight.requires_grad)
    ]
    parts = world_group.all_gather_json(
        {name: _checksum(local_tensor(weight)) for name, weight in named if is_shard(weight)}
    )
    sums = {
        name: (tuple(weight.shape), sum(own[name] for own in parts) if is_shard(weight) else _checksum(weight))
        for name, weight in named
    }
    return {
        "has_adapter": isinstance(model, PeftModel),
        "frozen_weights": digest({name: sums[name] for name, weight in named if not weight.requires_grad}),
        "first_weights": digest({name: sums[name] for name, weight in named if weight.requires_grad}),
    }


def differences(was: Identity, now: Identity, inputs: Inputs) -> Iterator[str]:
    """In the parts that `now` has. A setting that is newer than the run counts as having had its default."""
    before, after = {**LongStrawConfig().model_dump(mode="json"), **was["settings"]}, now["settings"]
    for name, value in after.items():
        is_same = _are_same_rewards(before[name], value) if name == "reward" else value == before[name]
        if not (is_same or name in _MAY_CHANGE):
            yield f"{name} was {brief(before[name])} and is {brief(value)}"
    yield from _data_differences(was["data"], now["data"], inputs)
    for key, value in now["model_config"].items():
        if value != (earlier := was["model_config"].get(key, value)):
            yield f"the model's {key} was {brief(earlier)} and is {brief(value)}"
    if was["end_tokens"] != now.get("end_tokens", was["end_tokens"]):
        yield f"the end tokens were {brief(was['end_tokens'])} and are {brief(now['end_tokens'])}"
    if any(was[part] != now.get(part, was[part]) for part in ("frozen_weights", "first_weights")):
        start, given = (settings["init_from"] or settings["model_name"] or "a model" for settings in (before, after))
        yield f"the weights of {given} are not those that the run began from, in {start}"


def _are_same_rewards(was: list[str] | None, now: list[str] | None) -> bool:
    """A reward's file may move too, and a function of one name may come from a file or from Python."""

    def is_same(a: str, b: str) -> bool:
        if FROM_PYTHON in (a.partition(":")[0], b.partition(":")[0]):
            return a.rpartition(":")[2] == b.rpartition(":")[2]
        return Path(a).name == Path(b).name

    return len(was or ()) == len(now or ()) and all(map(is_same, was or (), now or ()))


def _sets(inputs: Inputs) -> dict[str, Any]:
    return {"train_data": inputs.train, **{f"eval_data {name}": each for name, each in inputs.evals.items()}}


def _block_rows(rows: int) -> int:
    return max(1, -(-rows // _MOST_BLOCKS))


def _blocks(examples: Any) -> list[str]:
    size, digests = _block_rows(len(examples)), examples.digests.astype("<i8")
    starts = range(0, len(digests), size)
    return [hashlib.sha256(digests[start : start + size].tobytes()).hexdigest()[:16] for start in starts]


def _data_differences(was: Mapping[str, Any], now: Mapping[str, Any], inputs: Inputs) -> Iterator[str]:
    if was.keys() != now.keys():
        yield f"the data sets were {', '.join(was)} and are {', '.join(now)} (they are known by their names)"
        return
    for name, examples in _sets(inputs).items():
        pairs = enumerate(zip(was[name]["blocks"], now[name]["blocks"], strict=False))
        if was[name]["rows"] != len(examples):
            yield f"{name} had {was[name]['rows']:,} rows and has {len(examples):,}"
        elif (block := next((number for number, (a, b) in pairs if a != b), None)) is not None:
            size = _block_rows(len(examples))
            first = examples.source(block * size)
            where = f"at {first}" if size == 1 else f"in the {size:,} rows from {first}"
            yield f"{name} has other tokens or columns, first {where}"


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key not in _NOT_OF_THE_MODEL:
            yield prefix + key, value


def _checksum(weight: torch.Tensor) -> int:
    """A sum of whole numbers is the same on every device and in any order, and needs no copy to the host."""
    numbers = weight.data.reshape(-1).view({1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32))
    return int(torch.stack([part.sum(dtype=torch.int64) for part in numbers.split(_NUMBERS_AT_ONCE)]).sum())
