"""Temporarily turning a model into a small one that runs the same code, so that checking it is cheap.

The miniature is made of the model's own modules, with their patches and hooks. It runs on one rank with no
collective, and its parameters are stand-ins, so the real weights and their gradients are never written to.
"""

from collections.abc import Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from longstraw.compat.modules import EXPERTS_IMPLEMENTATION_KEY, hook_slots
from longstraw.compat.registries import child_slots, parameter_slots
from longstraw.models.code import CodeIndex, package_of
from longstraw.models.layers.find import find_layers, kind_of, text_decoder
from longstraw.models.patching import configs_of, probing, replaced, restoring
from longstraw.models.sharding.weights import sharding_of
from longstraw.parallel.shards import is_shard

_VOCABULARY = 4096
# Up to so many numbers, an fp32 copy of all weights is cheap, and is faster than widening each at every use.
_MOST_COPIED = 2**25
_LARGEST_COMPARED_WEIGHT = 2**18  # numbers. It admits adapters, gates and convolutions, but not the projections.
_WAKING_SCALE = 0.02  # the standard deviation that a trained matrix gets if it is still zero


def repeated_blocks(lm: Any, index: CodeIndex) -> set[nn.Module]:
    """Return the decoder's blocks that have the same code, hooks, settings and shapes as an earlier one."""
    layer_types = getattr(lm.config.get_text_config(), "layer_types", None) or ()
    first_blocks: dict[Hashable, nn.Module] = {}
    blocks = _block_list(lm)
    for number, block in enumerate(blocks):
        # The decoder chooses a block's mask and positions by its entry in `layer_types`.
        layer_type = layer_types[number] if number < len(layer_types) else None
        first_blocks.setdefault((index.signature(block), layer_type), block)
    return set(blocks) - set(first_blocks.values())


@contextmanager
def miniature(
    model: nn.Module, lm: Any, skipped: Collection[nn.Module], cuts_vocabulary: bool
) -> Iterator[list[Tensor]]:
    """Freeze the model, and yield the small weights of its stateful layers, which alone get a gradient.

    `lm` is the transformers model inside `model`. Its `skipped` blocks pass their input on unchanged.
    """
    with probing(lm.device), _skipping(_block_list(lm), skipped) as last_output, ExitStack() as undo:
        modules = list(model.modules())
        undo.enter_context(restoring(modules))
        _remove_trainer_hooks(modules)
        for block in _block_list(lm):
            block.register_forward_hook(last_output.record)
        if cuts_vocabulary:
            _cut_vocabulary(lm)
        compared = _install_stand_ins(lm)
        # The other implementations take all experts in one op, which would widen all of their weights at once.
        for config in configs_of(modules):
            undo.enter_context(replaced(vars(config), EXPERTS_IMPLEMENTATION_KEY, "eager"))
        if sharding := sharding_of(lm):
            sharding.imitate_on_one_rank(lm)
        yield compared


def _block_list(lm: Any) -> nn.ModuleList:
    """Return the first, outermost list that holds a stateful layer, or an empty list if there is none."""
    for module in text_decoder(lm).modules():
        if isinstance(module, nn.ModuleList) and any(map(kind_of, module.modules())):
            return module
    return nn.ModuleList()


def _remove_trainer_hooks(modules: list[nn.Module]) -> None:
    """Remove the hooks with which the trainer watches a step, so that it does not count the check's tokens."""
    for module in modules:
        for hooks in hook_slots(module):
            for hook_id, hook in list(hooks.items()):
                if package_of(hook) == "longstraw":
                    del hooks[hook_id]


@contextmanager
def _skipping(blocks: nn.ModuleList, skipped: Collection[nn.Module]) -> Iterator["_LastOutput"]:
    """Replace the skipped blocks, and yield the object from which they take the rest of their output."""
    last_output = _LastOutput()
    with ExitStack() as undo:
        for name, block in list(child_slots(blocks).items()):
            if block in skipped:
                undo.enter_context(replaced(child_slots(blocks), name, _SkippedBlock(block, last_output)))
        yield last_output


class _LastOutput:
    """Remembers what the latest block returned beside the hidden states, such as the keys that it selected."""

    def __init__(self) -> None:
        self._extras: tuple[Any, ...] | None = None

    def record(self, _block: nn.Module, _inputs: Any, output: Any) -> None:
        self._extras = None if isinstance(output, Tensor) else tuple(output[1:])

    def with_hidden_states(self, hidden_states: Tensor) -> Any:
        return hidden_states if self._extras is None else (hidden_states, *self._extras)


class _SkippedBlock(nn.Module):
    """Passes the hidden states on unchanged. It has the attributes of its block, but none of its parts."""

    def __init__(self, block: nn.Module, last_output: _LastOutput) -> None:
        super().__init__()
        vars(self)["skipped"] = block  # `setattr` would make the block a child
        self._last_output = last_output

    def forward(self, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        return self._last_output.with_hidden_states(hidden_states)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.skipped, name)
        if isinstance(value, nn.Module | Tensor):
            raise AttributeError(f"A skipped block has no {name}.")
        return value


def _install_stand_ins(lm: Any) -> list[Tensor]:
    """Replace each parameter by a stand-in, and return those that get a gradient."""
    in_layers = {weight for layer in find_layers(lm) for weight in layer.module.parameters()}
    weights = list(lm.parameters())
    plain = [weight for weight in weights if type(weight) is nn.Parameter or is_shard(weight)]
    is_quantized = len(plain) < len(weights)  # a quantized weight stays, and is frozen already
    copies_all = not is_quantized and sum(weight.numel() for weight in plain) <= _MOST_COPIED
    generator = torch.Generator().manual_seed(0)
    stand_ins: dict[Tensor, nn.Parameter] = {}
    for weight in plain:
        values = _values_for(weight, generator)
        is_compared = weight in in_layers and weight.numel() <= _LARGEST_COMPARED_WEIGHT and weight.is_floating_point()
        if is_compared or copies_all:
            values = _at_least_float32(values).contiguous()
        stand_ins[weight] = nn.Parameter(values, requires_grad=is_compared)
    for module in lm.modules():
        slots = parameter_slots(module)
        slots.update({name: stand_ins[weight] for name, weight in slots.items() if weight in stand_ins})
        for name, buffer in list(module.named_buffers(recurse=False)):
            values = _usable(buffer)
            setattr(module, name, _at_least_float32(values) if copies_all else values)
    return [stand_in for stand_in in stand_ins.values() if stand_in.requires_grad]


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _usable(tensor: Tensor) -> Tensor:
    """Return a copy of a tensor that was made in inference mode, which autograd refuses to save, or else itself."""
    return tensor.clone() if tensor.is_inference() else tensor


def _values_for(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Return the weight's own values where they are whole and tell something, or else random ones."""
    if is_shard(weight):
        return _random_view(weight, weight.size(-1) ** -0.5, generator)
    values = weight.detach()
    is_trained_matrix = weight.requires_grad and weight.ndim == 2 and weight.numel() > 0
    # LoRA's B starts at zero, which would hide any mistake about the adapter. One row rules most matrices out.
    if is_trained_matrix and not values[-1].any() and not values.any():
        return _random_view(weight, _WAKING_SCALE, generator).to(weight.dtype)
    return _usable(values)


def _random_view(weight: Tensor, scale: float, generator: torch.Generator) -> Tensor:
    """Return fp32 noise of the weight's shape that takes almost no memory: each row is the one before it, shifted."""
    noise = torch.randn(sum(weight.shape), generator=generator, device="cpu", dtype=torch.float32) * scale
    return noise.to(weight.device).as_strided(weight.shape, [1] * weight.ndim)


def _cut_vocabulary(lm: Any) -> None:
    """Keep the first rows of the embeddings and of the LM head, unless an adapter or quantization wraps either."""
    embedding, head = lm.get_input_embeddings(), lm.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear or head.out_features <= _VOCABULARY:
        return
    embedding.padding_idx = None
    generator = torch.Generator().manual_seed(0)
    for module in (embedding, head):
        slots = parameter_slots(module)
        for name, weight in slots.items():
            if weight is not None:
                slots[name] = nn.Parameter(_values_for(weight, generator)[:_VOCABULARY], requires_grad=False)
