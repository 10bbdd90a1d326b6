"""Loading the model that a source describes, whole, and saying what was loaded."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AutoModelForCausalLM

from longstraw.config.runs import is_run
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype
from longstraw.models.load.loading import Loaded, load_adapter, load_config, load_state, load_weights
from longstraw.models.load.locating import EMA, named_base
from longstraw.models.load.overrides import seeded
from longstraw.models.load.quantization import is_4_bit, nf4_options, stored_format, widening_options
from longstraw.models.load.source import ModelSource, skeleton
from longstraw.records.manifest import MANIFEST, verified

Say = Callable[[str], None]


def say_nothing(message: str) -> None:
    """The `Say` of a caller who is not watching."""


def open_model(config: LongStrawConfig, source: ModelSource, say: Say = say_nothing) -> Any:
    return with_adapter(open_base(config, source, say), config, source, say)


def open_base(config: LongStrawConfig, source: ModelSource, say: Say = say_nothing) -> Any:
    device = choose_device(config.device)
    dtype, options = choose_dtype(config.dtype, device), widening_options(source.config)
    if source.is_random:
        return seeded(lambda: AutoModelForCausalLM.from_config(deepcopy(source.config), dtype=dtype), config).to(device)
    assert source.location is not None
    require_undamaged(Path(base := source.location.base))
    if config.quantization and not stored_format(source.config):
        options = nf4_options(skeleton(source.config), dtype)
    if source.foreign is None:
        loaded = load_weights(base, source.stored_config, device, dtype, options)
        # A published checkpoint may hold more than its causal LM, such as an image encoder.
        require_whole(loaded, base, config, refuses_extra=False)
        if loaded.missing or loaded.unexpected:
            say(f"loaded {base}: {loaded}" + "; the missing ones are random" * bool(loaded.missing))
        return loaded.model
    foreign, empty = source.foreign, skeleton(source.stored_config)
    loaded = load_state(empty, base, device, dtype, {**options, "state_dict": foreign.state()})
    require_whole(loaded, str(foreign.path), config)
    rest = f"; the missing ones are {_fill(loaded, base, dtype)}" if loaded.missing else ""
    count = len(empty.state_dict()) - len(loaded.missing)
    say(f"loaded {count:,} weights from {', '.join([str(foreign.path), *foreign.notes])}: {loaded}{rest}")
    return loaded.model


def with_adapter(lm: Any, config: LongStrawConfig, source: ModelSource, say: Say = say_nothing) -> Any:
    if source.adapter is None:
        return lm
    assert source.location is not None
    require_undamaged(source.adapter)
    base, named = source.location.base, named_base(source.adapter)
    notes = [f"on {base}"]
    if named and Path(named).resolve() != Path(base).resolve():
        notes.append(f"though it names {named} as its base")
    if source.is_resized:
        size = source.config.get_text_config().vocab_size
        lm.resize_token_embeddings(size, mean_resizing=False)
        notes.append(f"with its own vocabulary of {size:,} tokens, not {source.own_vocabulary:,}")
    loaded = load_adapter(lm, source.adapter)
    require_whole(loaded, str(source.adapter), config)
    count = sum(weight.requires_grad for weight in loaded.model.parameters()) - len(loaded.missing)
    say(f"loaded {count:,} weights from the adapter {source.adapter}, {', '.join(notes)}: {loaded}")
    return loaded.model


def merged(model: Any) -> Any:
    """The model under an adapter, with that merged in. Merged into a tied weight, it would change both its uses."""
    lm = model.get_base_model()
    ends = lm.get_input_embeddings(), lm.get_output_embeddings()
    embedding, head = (end.get_base_layer() if isinstance(end, BaseTunerLayer) else end for end in ends)
    if (embedding, head) != ends and embedding.weight is head.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        lm.config.tie_word_embeddings = lm.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def require_whole(loaded: Loaded, name: str, config: LongStrawConfig, refuses_extra: bool = True) -> None:
    if (loaded.missing or (refuses_extra and loaded.unexpected)) and not config.allow_partial_load:
        lacks = (
            "lacks some of the model's weights, or has them in other shapes"
            if loaded.missing
            else "has more weights than the model"
        )
        raise UserError(f"{name} {lacks}: {loaded}. Check that it is this model's, or set allow_partial_load.")
    trained = {name for name, weight in loaded.model.named_parameters() if weight.requires_grad}
    if trained and trained <= set(loaded.missing):
        raise UserError(f"{name} has none of this model's weights: {loaded}.")


@torch.no_grad()
def _fill(loaded: Loaded, base: str, dtype: torch.dtype) -> str:
    """Take the missing weights from the model that was named, and return where they came from."""
    if is_4_bit(loaded.model):
        raise UserError("A partial checkpoint cannot be loaded in 4 bits. Leave quantization unset.")
    try:
        donor = load_weights(base, load_config(base, False), torch.device("cpu"), dtype, {})
    except UserError:
        return f"random, as {base} has no weights"
    ours, theirs = loaded.model.state_dict(), donor.model.state_dict()
    taken = [name for name in loaded.missing if name not in donor.missing and theirs[name].shape == ours[name].shape]
    for name in taken:
        ours[name].copy_(theirs[name])
    return (
        f"from {base}" if taken == loaded.missing else f"from {base}, but for {len(loaded.missing) - len(taken)} random"
    )


def require_undamaged(folder: Path) -> None:
    """Only a run's own checkpoints have checksums."""
    folder = folder.parent if folder.name == EMA else folder
    if is_run(folder.parent.parent) and (folder / MANIFEST).exists():
        verified(folder, with_state=False)
