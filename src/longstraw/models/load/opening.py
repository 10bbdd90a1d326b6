"""Loading the model that a source describes, and telling the user what was loaded."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from longstraw.config.runs import is_run
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.devices import choose_device, choose_dtype
from longstraw.models.load.loading import LoadReport, auto_class, load_adapter, load_config, load_state, load_weights
from longstraw.models.load.locating import EMA, named_base
from longstraw.models.load.overrides import build_seeded
from longstraw.models.load.quantization import is_4_bit, nf4_options, stored_format, widening_options
from longstraw.models.load.source import ModelSource, skeleton
from longstraw.records.manifest import MANIFEST, verified

Say = Callable[[str], None]


def say_nothing(message: str) -> None:
    """Discard the message."""


def open_model(config: LongStrawConfig, source: ModelSource, say: Say = say_nothing) -> Any:
    """Load the base model and any adapter that the source has."""
    return with_adapter(open_base(config, source, say), config, source, say)


def open_base(config: LongStrawConfig, source: ModelSource, say: Say = say_nothing) -> Any:
    """Load the model without its adapter, or build it with random weights."""
    device = choose_device(config.device)
    dtype = choose_dtype(config.dtype, device)
    if source.is_random:
        lm = build_seeded(lambda: auto_class(source.config).from_config(deepcopy(source.config), dtype=dtype), config)
        return lm.to(device)
    assert source.location is not None
    base = source.location.base
    require_undamaged(Path(base))
    options = widening_options(source.config)
    if config.quantization and not stored_format(source.config):
        options = nf4_options(skeleton(source.config), dtype)

    if source.foreign is None:
        loaded = load_weights(base, source.stored_config, device, dtype, options)
        # A published checkpoint may hold more than its causal LM, such as an image encoder.
        require_whole(loaded, base, config, refuses_extra=False)
        if loaded.missing:
            say(f"loaded {base}: {loaded}; the missing ones are random")
        elif loaded.unexpected:
            say(f"loaded {base}: {loaded}")
        return loaded.model

    foreign = source.foreign
    empty = skeleton(source.stored_config)
    loaded = load_state(empty, base, device, dtype, {**options, "state_dict": foreign.state()})
    require_whole(loaded, str(foreign.path), config)
    count = len(empty.state_dict()) - len(loaded.missing)
    message = f"loaded {count:,} weights from {', '.join([str(foreign.path), *foreign.notes])}: {loaded}"
    if loaded.missing:
        message += f"; the missing ones are {_fill_missing(loaded, base, dtype)}"
    say(message)
    return loaded.model


def with_adapter(lm: Any, config: LongStrawConfig, source: ModelSource, say: Say = say_nothing) -> Any:
    """Return `lm` with the source's adapter loaded onto it, or as it is if there is none."""
    if source.adapter is None:
        return lm
    assert source.location is not None
    require_undamaged(source.adapter)
    base = source.location.base
    named = named_base(source.adapter)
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
    """Return the model under an adapter, with the adapter merged into its weights."""
    lm = model.get_base_model()
    embedding = lm.get_input_embeddings()
    head = lm.get_output_embeddings()
    is_adapted = isinstance(embedding, BaseTunerLayer) or isinstance(head, BaseTunerLayer)
    embedding, head = _without_adapter(embedding), _without_adapter(head)
    if is_adapted and embedding.weight is head.weight:  # merged into a tied weight, it would change both of its uses
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        lm.config.tie_word_embeddings = lm.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _without_adapter(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def require_whole(loaded: LoadReport, name: str, config: LongStrawConfig, refuses_extra: bool = True) -> None:
    """Raise `UserError` if the checkpoint of that name does not match the model, unless a partial load is allowed."""
    if not config.allow_partial_load:
        details = f"{loaded}. Check that it is this model's, or set allow_partial_load."
        if loaded.missing:
            raise UserError(f"{name} lacks some of the model's weights, or has them in other shapes: {details}")
        if refuses_extra and loaded.unexpected:
            raise UserError(f"{name} has more weights than the model: {details}")
    trained = {weight_name for weight_name, weight in loaded.model.named_parameters() if weight.requires_grad}
    if trained and trained <= set(loaded.missing):
        raise UserError(f"{name} has none of this model's weights: {loaded}.")


@torch.no_grad()
def _fill_missing(loaded: LoadReport, base: str, dtype: torch.dtype) -> str:
    """Copy the missing weights from the model `base`, and return a phrase that says where they came from."""
    if is_4_bit(loaded.model):
        raise UserError("A partial checkpoint cannot be loaded in 4 bits. Leave quantization unset.")
    try:
        donor = load_weights(base, load_config(base, False), torch.device("cpu"), dtype, {})
    except UserError:
        return f"random, as {base} has no weights"
    weights = loaded.model.state_dict()
    donor_weights = donor.model.state_dict()
    still_random = 0
    for name in loaded.missing:
        if name not in donor.missing and donor_weights[name].shape == weights[name].shape:
            weights[name].copy_(donor_weights[name])
        else:
            still_random += 1
    return f"from {base}, but for {still_random} random" if still_random else f"from {base}"


def require_undamaged(folder: Path) -> None:
    """Verify the checksums of the folder's files, if it is a run's own checkpoint. No other has any."""
    folder = folder.parent if folder.name == EMA else folder
    if is_run(folder.parent.parent) and (folder / MANIFEST).exists():
        verified(folder, with_state=False)
