"""Which of a model's weights get LoRA."""

from collections import Counter
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from longstraw.errors import UserError
from longstraw.models.layers.find import text_decoder
from longstraw.models.layers.indexer import Indexer

_ROUTER_NAMES = frozenset({"gate", "router", "shared_expert_gate"})


def choosers(lm: nn.Module) -> set[nn.Module]:
    """The routers and indexers, with their parts. They make discrete choices, which have no gradient."""
    found = set()
    for module in lm.modules():
        children = dict(module.named_children())
        if Indexer.matches(module):
            found |= set(module.modules())
        elif "experts" in children:
            found |= {part for name in _ROUTER_NAMES & set(children) for part in children[name].modules()}
    return found


def lora_targets(lm: Any, on_experts: bool) -> tuple[set[str], set[str]]:
    """The names of the text decoder's linear layers, but for routers and indexers, and of its fused experts."""
    candidates = set(text_decoder(lm).modules()) - choosers(lm) - {lm.get_output_embeddings()}
    linear, fused = set(), set()
    for name, module in lm.named_modules():
        if module not in candidates or ("experts" in name.split(".") and not on_experts):
            continue
        if isinstance(module, nn.Linear | Conv1D):
            linear.add(name)
        elif "experts" in name.split("."):
            fused |= {f"{name}.{own}" for own, weight in module.named_parameters(recurse=False) if weight.ndim == 3}
    if on_experts and not any("experts" in name.split(".") for name in linear | fused):
        raise UserError("lora_experts is true, but this model has no routed experts. Leave it unset.")
    return linear, fused


def add_lora(lm: Any, rank: int, alpha: float, on_experts: bool) -> Any:
    """PEFT keeps the adapter in fp32."""
    linear, fused = lora_targets(lm, on_experts)
    others = {name for name, _ in (*lm.named_modules(), *lm.named_parameters())} - linear - fused
    # PEFT takes a bare `gate_proj` to mean the fused experts too, so beside experts no name is bare.
    shortest = 2 if any("experts" in name.split(".") for name in others | fused) else 1
    config = LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=_endings(linear, others, shortest),
        target_parameters=_endings(fused, others, shortest) or None,
        fan_in_fan_out=any(isinstance(lm.get_submodule(name), Conv1D) for name in linear),
        task_type="CAUSAL_LM",
    )
    return get_peft_model(lm, config)


def adapted(model: nn.Module) -> dict[str, int]:
    """How many layers of each name have an adapter."""
    names = []
    for name, module in model.named_modules():
        if isinstance(module, BaseTunerLayer):
            *_, parent, own = ["", *(part for part in name.split(".") if part != "base_layer")]
            weight = getattr(module, "parameter_name", None)
            names.append(f"{own}.{weight}" if weight else f"{parent}.{own}" if "expert" in parent else own)
    return dict(Counter(names))


def _endings(names: set[str], others: set[str], shortest: int) -> list[str]:
    """For each name, the shortest ending that none of `others` has. PEFT matches endings."""

    def endings(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[-count:]) for count in range(shortest, len(parts))]

    taken = {ending for name in others for ending in (*endings(name), name)}
    return sorted({next((ending for ending in endings(name) if ending not in taken), name) for name in names})
