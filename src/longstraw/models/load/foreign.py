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
_PREFIX = re.compile(r"(?:module\.|model\.)*")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TABLE = re.compile(r"\.(?:embed_tokens|embed_in|embed_out|wte|lm_head)\.(?:base_layer\.|original_module\.)?weight$")


@dataclass(frozen=True)
class Foreign:
    """Weights that `from_pretrained` would not find, or would not read right, in the model's folder."""

    path: Path
    config: Any  # the model's, with the checkpoint's vocabulary, tying and type
    prefix: str
    grown: tuple[str, ...]  # tables that get more rows
    repeated: str | None  # the second name of a tied weight
    notes: tuple[str, ...]

    def state(self) -> State:
        state = _renamed(read_state(self.path)[0], self.prefix)
        for name in self.grown:  # a new token starts as the mean of the others
            table = state[name]
            more = table.float().mean(0).expand(self.config.get_text_config().vocab_size - len(table), *table.shape[1:])
            state[name] = torch.cat([table, more.to(table.dtype)])
        state = {name: tensor for name, tensor in state.items() if name != self.repeated}
        # transformers takes the tensors as they are, and two weights in one piece of memory would train as one.
        firsts = {tensor.data_ptr(): name for name, tensor in reversed(state.items())}
        return {name: tensor if firsts[tensor.data_ptr()] == name else tensor.clone() for name, tensor in state.items()}


def adapter_vocabulary(folder: Path) -> int | None:
    """PEFT saves the embeddings with an adapter whose model was given more tokens."""
    file = next((folder / name for name in _ADAPTER_FILES if (folder / name).is_file()), None)
    try:
        state = read_state(file)[0] if file else {}
    except UnreadableWeights:
        return None  # PEFT will try, and say what is wrong
    return next((len(tensor) for name, tensor in state.items() if _TABLE.search(name)), None)


def examine(path: Path, config: Any, skeleton: Any, may_grow: bool) -> Foreign:
    raw, under = read_state(path)
    if adapted := next((name for name in raw if "lora_" in name), None):
        raise UserError(f"{path} holds LoRA weights, such as {adapted}. Save the adapter with PEFT's save_pretrained.")
    prefix = _best_prefix(raw, skeleton)
    state, config = _renamed(raw, prefix), copy.deepcopy(config)
    if hollow := next((name for name, tensor in raw.items() if name.endswith("weight") and _is_hollow(tensor)), None):
        raise UserError(f"{path} holds no values for {hollow}. Gather the weights from all ranks before saving.")
    notes = [f"under '{under}'"] if under else []
    notes += [f"without the prefix '{prefix}'"] if prefix else []
    notes += ["without its wrappers' names"] if any(map(_WRAPPERS.search, raw)) else []

    embedding, head = (
        _own_names(part, skeleton, state)
        for part in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    )
    text, tables = config.get_text_config(), [*embedding, *head]
    grown: tuple[str, ...] = ()
    own = len(skeleton.get_input_embeddings().weight)
    if tables and (rows := len(state[tables[0]])) != own:
        if rows < own and may_grow:
            grown = tuple(tables)
            notes.append(f"with {own - rows:,} more tokens than its {rows:,}, each the mean of those")
        else:
            text.vocab_size = rows
            if (getattr(text, "pad_token_id", None) or 0) >= rows:
                text.pad_token_id = None
            notes.append(f"with its own vocabulary of {rows:,} tokens, not {own:,}")
    is_tied = skeleton.get_input_embeddings().weight is skeleton.get_output_embeddings().weight
    repeated = head[0] if is_tied and embedding and head and head[0].endswith("weight") else None
    if repeated and not state[embedding[0]].equal(state[repeated]):
        repeated = None
        config.tie_word_embeddings = text.tie_word_embeddings = False
        notes.append("with its own LM head, which is not tied to the embeddings")
    if raw and (stored := max(raw.values(), key=torch.numel).dtype) in (torch.float32, torch.bfloat16, torch.float16):
        config.dtype = stored  # the plan counts the memory that converting from it takes
    return Foreign(path, config, prefix, grown, repeated, tuple(notes))


def _is_hollow(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or not tensor.numel()


def _renamed(state: State, prefix: str) -> State:
    return {_WRAPPERS.sub("", name).removeprefix(prefix): tensor for name, tensor in state.items()}


def _best_prefix(state: State, skeleton: Any) -> str:
    """`model.` is a wrapper's name in some checkpoints and the model's own in others, so each length is tried."""
    names, expected = list(_renamed(state, "")), set(skeleton.state_dict())
    chains = {match[0] for name in names if (match := _PREFIX.match(name))}
    prefixes = {chain[: dot.end()] for chain in chains for dot in re.finditer(r"^|\.", chain)} | {""}

    def merit(prefix: str) -> tuple[int, int, int]:
        rest = [name.removeprefix(prefix) for name in names]
        # transformers itself adds the trunk's name where it is missing, and maps a multimodal checkpoint's names.
        found = sum(2 * (name in expected) + (f"{skeleton.base_model_prefix}.{name}" in expected) for name in rest)
        return found, prefix.count("module."), -len(prefix)

    return max(sorted(prefixes), key=merit)


def _own_names(part: Any, skeleton: Any, state: State) -> list[str]:
    """The checkpoint's names for the weight, and then the bias, of one of the skeleton's modules."""
    module = next((name for name, each in skeleton.named_modules() if each is part), "")
    spellings = dict.fromkeys([module, module.removeprefix(f"{skeleton.base_model_prefix}.")])
    return [name for kind in ("weight", "bias") for spelling in spellings if (name := f"{spelling}.{kind}") in state]
