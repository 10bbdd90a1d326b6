"""Running a stock transformers model with the engine's attention, and leaving it as it was."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from longstraw.errors import StalePagesError
from longstraw.models.lora import lean_lora_forward
from longstraw.models.support import causal_lm, check_attention_arguments, refuse
from longstraw.models.version import WeightsVersion

# (layer, query, key, value, scale) to the attention's output, [batch, tokens, heads, width].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

_IMPLEMENTATION = "longstraw"  # no mask function has this name, so transformers builds no mask


class AttachedModel:
    """One version of a model's weights, as the engine runs them.

    The model is changed only inside `running()`. Between engine calls it is the stock model, so several
    prompts can be open on it and its owner can call it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.lm = causal_lm(model)
        self.config = self.lm.config
        self.num_layers: int = self.config.num_hidden_layers
        self.vocab_size: int = self.lm.get_input_embeddings().weight.size(0)
        self.device: torch.device = self.lm.device
        self._modules = list(self.lm.modules())
        self._lean_forwards = [(m, forward) for m in self._modules if (forward := lean_lora_forward(m))]
        self._version = WeightsVersion(self._modules)
        # The sweep must recompute what the read computed, whatever autocast says by then.
        self._autocast = torch.is_autocast_enabled(self.device.type)
        self._autocast_dtype = torch.get_autocast_dtype(self.device.type)
        self._output_class: Any = None
        self._running = False

    def require_same_weights(self) -> None:
        if not self._version.is_current():
            raise StalePagesError(
                "The model's weights or adapters changed after this prompt was read. Call prompt.backward() "
                "before optimizer.step(), and read the prompt again after every update."
            )

    @contextmanager
    def running(self) -> Iterator[None]:
        """Swap in our attention. Evaluation mode turns off dropout and the model's own checkpointing."""
        with ExitStack() as undo:
            if not self._running:
                undo.enter_context(_replaced(vars(self), "_running", True))
                undo.enter_context(_replaced(vars(self.config), "_attn_implementation_internal", _IMPLEMENTATION))
                for module in self._modules:
                    if module.training:
                        undo.enter_context(_replaced(vars(module), "training", False))
                for module, forward in self._lean_forwards:
                    undo.enter_context(_replaced(vars(module), "forward", forward))
            yield

    def hidden_states(self, ids: Tensor, start: int, attend: Attend) -> Tensor:
        """The input of the LM head for `ids`, `[batch, tokens]`, whose first column is at position `start`."""
        layers = _LayerCalls(attend)
        positions = torch.arange(start, start + ids.size(1), device=self.device).unsqueeze(0)
        with self.running(), self._precision():
            output = self.lm.base_model(
                input_ids=ids,
                position_ids=positions,
                use_cache=False,
                return_dict=True,
                longstraw_layers=layers,
            )
        if layers.count != self.num_layers:
            refuse(f"{layers.count} of its {self.num_layers} layers use transformers' attention interface")
        self._output_class = type(output)
        return output.last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        """`[tokens, width]` to `[tokens, vocabulary]`.

        Some families scale or cap their logits after the LM head. So this runs the model's own forward, with
        a stand-in for the layers that hands it `hidden`.
        """
        stand_in = _Constant(self._output_class(last_hidden_state=hidden.unsqueeze(0)))
        with (
            self.running(),
            self._precision(),
            _replaced(self.lm._modules, self.lm.base_model_prefix, stand_in),
        ):
            return self.lm(inputs_embeds=hidden.unsqueeze(0), use_cache=False, return_dict=True).logits.squeeze(0)

    def _precision(self) -> torch.autocast:
        # Autocast's cache would hand a cast made without a graph to a later pass that needs one.
        return torch.autocast(self.device.type, self._autocast_dtype, self._autocast, cache_enabled=False)


class _LayerCalls:
    """Numbers the attention calls of one forward pass."""

    def __init__(self, attend: Attend) -> None:
        self._attend = attend
        self.count = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        self.count += 1
        return self._attend(self.count - 1, q, k, v, scale)


class _Constant(nn.Module):
    def __init__(self, output: Any) -> None:
        super().__init__()
        self._output = output

    def forward(self, *_args: Any, **_kwargs: Any) -> Any:
        return self._output


@contextmanager
def _replaced(attributes: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    absent = name not in attributes
    original = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if absent:
            del attributes[name]
        else:
            attributes[name] = original


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    longstraw_layers: _LayerCalls | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    if longstraw_layers is None:
        refuse(f"{type(module).__name__} does not receive the keyword arguments of the model's forward")
    check_attention_arguments({"attention_mask": attention_mask, **arguments})
    scale = query.size(-1) ** -0.5 if scaling is None else scaling
    device_type = query.device.type
    if not torch.is_autocast_enabled(device_type):
        return longstraw_layers(query, key, value, scale), None
    dtype = torch.get_autocast_dtype(device_type)  # under autocast, RoPE leaves queries and keys in fp32
    with torch.autocast(device_type, enabled=False):
        return longstraw_layers(query.to(dtype), key.to(dtype), value.to(dtype), scale), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
