"""Fitting a training script's checkpoint to a model: its names, its vocabulary and its tied weights."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longstraw.errors import UserError
from longstraw.models.load.weight_files import State, UnreadableWeights, read_state

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TABLE = re.compile(r"\.(?:embed_tokens|embed_in|embed_out|wte|lm_head)\.(?:base_layer\.|original_module\.)?weight$")
_LOADABLE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class ForeignCheckpoint:
    """Weights that `from_pretrained` would not find in the model's folder, or would not read correctly."""

    path: Path
    config: Any  # the model's, with the checkpoint's vocabulary, tying and type
    prefix: str  # it is removed from each name
    grown: tuple[str, ...]  # the embeddings and LM head, if they get more rows
    repeated: str | None  # the second name of a tied weight
    notes: tuple[str, ...]  # clauses that tell the user how the checkpoint was fitted

    def state(self) -> State:
        """Read the weights, under the model's names and with its number of tokens."""
        state = _renamed(read_state(self.path)[0], self.prefix)
        for name in self.grown:
            state[name] = _with_mean_rows(state[name], self.config.get_text_config().vocab_size)
        if self.repeated:
            del state[self.repeated]
        # transformers takes the tensors as they are, and two weights in one piece of memory would train as one.
        addresses = set()
        for name, tensor in state.items():
            if tensor.data_ptr() in addresses:
                state[name] = tensor.clone()
            addresses.add(tensor.data_ptr())
        return state


def adapter_vocabulary(folder: Path) -> int | None:
    """Return the number of rows of the embeddings that an adapter holds, or None if it holds none.

    PEFT saves the embeddings with an adapter whose model was given more tokens.
    """
    files = [folder / name for name in _ADAPTER_FILES if (folder / name).is_file()]
    if not files:
        return None
    try:
        state, _ = read_state(files[0])
    except UnreadableWeights:
        return None  # PEFT will try, and say what is wrong
    return next((len(tensor) for name, tensor in state.items() if _TABLE.search(name)), None)


def fit_checkpoint(path: Path, config: Any, skeleton: Any, may_grow: bool) -> ForeignCheckpoint:
    """Work out how to load the weights at `path` into the model that `config` and `skeleton` describe.

    With `may_grow`, a checkpoint with fewer tokens than the model gets more rows. Otherwise the model takes its size.
    """
    raw, nested_under = read_state(path)
    _require_whole_weights(path, raw)
    prefix = _best_prefix(raw, skeleton)
    state = _renamed(raw, prefix)
    config = copy.deepcopy(config)
    text = config.get_text_config()
    notes = []
    if nested_under:
        notes.append(f"under '{nested_under}'")
    if prefix:
        notes.append(f"without the prefix '{prefix}'")
    if any(map(_WRAPPERS.search, raw)):
        notes.append("without its wrappers' names")

    embedding = _names_in_checkpoint(skeleton.get_input_embeddings(), skeleton, state)
    head = _names_in_checkpoint(skeleton.get_output_embeddings(), skeleton, state)
    tables = (*embedding, *head)
    model_rows = len(skeleton.get_input_embeddings().weight)
    rows = len(state[tables[0]]) if tables else model_rows
    grown: tuple[str, ...] = ()
    if rows < model_rows and may_grow:
        grown = tables
        notes.append(f"with {model_rows - rows:,} more tokens than its {rows:,}, each the mean of those")
    elif rows != model_rows:
        text.vocab_size = rows
        if (getattr(text, "pad_token_id", None) or 0) >= rows:
            text.pad_token_id = None
        notes.append(f"with its own vocabulary of {rows:,} tokens, not {model_rows:,}")

    repeated = None
    is_tied = skeleton.get_input_embeddings().weight is skeleton.get_output_embeddings().weight
    if is_tied and embedding and head and head[0].endswith("weight"):
        if state[embedding[0]].equal(state[head[0]]):
            repeated = head[0]
        else:
            config.tie_word_embeddings = text.tie_word_embeddings = False
            notes.append("with its own LM head, which is not tied to the embeddings")

    if raw and (stored_type := max(raw.values(), key=torch.numel).dtype) in _LOADABLE_TYPES:
        config.dtype = stored_type  # the plan counts the memory that converting from it takes
    return ForeignCheckpoint(path, config, prefix, grown, repeated, tuple(notes))


def _require_whole_weights(path: Path, state: State) -> None:
    """Raise `UserError` for a checkpoint that holds an adapter, or only the placeholders of sharded weights."""
    for name in state:
        if "lora_" in name:
            raise UserError(f"{path} holds LoRA weights, such as {name}. Save the adapter with PEFT's save_pretrained.")
    for name, tensor in state.items():
        if name.endswith("weight") and (tensor.is_meta or not tensor.numel()):
            raise UserError(f"{path} holds no values for {name}. Gather the weights from all ranks before saving.")


def _with_mean_rows(table: torch.Tensor, rows: int) -> torch.Tensor:
    """Return the table with so many rows. A new token starts as the mean of the others."""
    new_rows = table.float().mean(0).expand(rows - len(table), *table.shape[1:])
    return torch.cat([table, new_rows.to(table.dtype)])


def _renamed(state: State, prefix: str) -> State:
    return {_WRAPPERS.sub("", name).removeprefix(prefix): tensor for name, tensor in state.items()}


def _best_prefix(state: State, skeleton: Any) -> str:
    """Return the prefix whose removal leaves the most names that the model has.

    `model.` is a wrapper's name in some checkpoints and the model's own in others, so each length is tried.
    """
    names = list(_renamed(state, ""))
    expected = set(skeleton.state_dict())
    prefixes = {""}
    for name in names:
        prefix = ""
        for part in name.split(".")[:-1]:
            if part not in ("module", "model"):
                break
            prefix += f"{part}."
            prefixes.add(prefix)

    def merit(prefix: str) -> tuple[int, int, int]:
        score = 0
        for name in names:
            rest = name.removeprefix(prefix)
            if rest in expected:
                score += 2
            # transformers itself adds the trunk's name where it is missing, and maps a multimodal checkpoint's names.
            if f"{skeleton.base_model_prefix}.{rest}" in expected:
                score += 1
        return score, prefix.count("module."), -len(prefix)

    return max(sorted(prefixes), key=merit)


def _names_in_checkpoint(module: Any, skeleton: Any, state: State) -> list[str]:
    """Return the checkpoint's names for the weight, and then the bias, of one of the skeleton's modules."""
    path = next((name for name, part in skeleton.named_modules() if part is module), "")
    spellings = dict.fromkeys([path, path.removeprefix(f"{skeleton.base_model_prefix}.")])
    names = []
    for kind in ("weight", "bias"):
        for spelling in spellings:
            if f"{spelling}.{kind}" in state:
                names.append(f"{spelling}.{kind}")
    return names
