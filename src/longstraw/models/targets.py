"""Choosing the weights that get LoRA, and adding it."""

import copy
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from peft import LoraConfig, PeftConfig, get_peft_config, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from longstraw.config.groups.model import ALL_LINEAR
from longstraw.errors import UserError, brief
from longstraw.models.layers.find import kind_of, text_modules
from longstraw.models.layers.kind import has_parts
from longstraw.models.layers.mamba import Mamba2

_ROUTER_NAMES = frozenset({"gate", "router", "shared_expert_gate"})
# vLLM folds this weight of latent attention into others. It loads an adapter of it, and never applies that.
IGNORED_BY_VLLM = "kv_b_proj"


def routers_and_indexers(lm: nn.Module) -> set[nn.Module]:
    """Return the modules that make discrete choices, which have no gradient, with all of their parts."""
    found: set[nn.Module] = set()
    for module in lm.modules():
        children = dict(module.named_children())
        kind = kind_of(module)
        if kind and kind.selects_keys:
            found.update(module.modules())
        elif "experts" in children:
            for name in _ROUTER_NAMES & children.keys():
                found.update(children[name].modules())
    return found


def grouped_linears(lm: nn.Module) -> set[nn.Module]:
    """Return the linear layers whose weight is several matrices, as in DeepSeek-V4. Only their own forward knows it."""
    return {module for module in lm.modules() if isinstance(module, nn.Linear) and has_parts(module, "n_groups")}


def _never_adapted(lm: Any) -> set[nn.Module]:
    found = routers_and_indexers(lm) | grouped_linears(lm) | {lm.get_output_embeddings()}
    for module in lm.modules():
        if Mamba2.matches(module):  # the stock training kernel reads its weight directly, so PEFT refuses it
            found.add(module.out_proj)
        elif has_parts(module, "input_mix_weight_down"):  # the gates of a hyper-connection
            found.update(module.children())
    return found


def lora_targets(lm: Any, on_experts: bool, target_modules: Sequence[str] | None = None) -> tuple[set[str], set[str]]:
    """Return the names of the linear layers that get LoRA, and those of the weights of fused experts that do.

    They are all in the text decoder. Routers, indexers and the LM head get none. `target_modules` is the setting
    `lora_target_modules`. It chooses among the layers outside the routed experts, which `on_experts` alone decides.
    """
    candidates = set(text_modules(lm)) - _never_adapted(lm)
    linear, fused = set(), set()
    for name, module in lm.named_modules():
        if module not in candidates or (is_in_experts(name) and not on_experts):
            continue
        if isinstance(module, nn.Linear | Conv1D):
            linear.add(name)
        elif is_in_experts(name):
            for weight_name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 3:
                    fused.add(f"{name}.{weight_name}")
    if on_experts and not any(map(is_in_experts, linear | fused)):
        raise UserError("lora_experts is true, but this model has no routed experts. Leave it unset.")
    in_experts = set(filter(is_in_experts, linear))
    return _chosen(linear - in_experts, target_modules) | in_experts, fused


def require_same_targets(model: nn.Module, target_modules: Sequence[str] | None) -> None:
    """Raise `UserError` if `target_modules` names other layers than the adapter that the model has already."""
    if target_modules is None or list(target_modules) == [ALL_LINEAR]:
        return
    names = set()
    for name, module in model.named_modules():
        if isinstance(module, BaseTunerLayer) and not is_in_experts(name):
            names.add(name)
    matches = [_matching(names, target) for target in target_modules]
    if not all(matches) or set().union(*matches) != names:
        raise UserError(
            f"lora_target_modules is {brief(target_modules)}, but the model's own adapter differs. Leave it unset."
        )


def is_in_experts(name: str) -> bool:
    """Return whether the module or weight of that dotted name belongs to a layer's routed experts."""
    return "experts" in name.split(".")


def add_lora(lm: Any, rank: int, alpha: float, on_experts: bool, target_modules: Sequence[str] | None = None) -> Any:
    """Return a PEFT model with a new adapter on the `lora_targets`. PEFT keeps the adapter in fp32."""
    linear, fused = lora_targets(lm, on_experts, target_modules)
    others = {name for name, _ in (*lm.named_modules(), *lm.named_parameters())} - linear - fused
    # PEFT takes a bare `gate_proj` to mean the fused experts too, so beside experts no name is bare.
    least_parts = 2 if any(map(is_in_experts, others | fused)) else 1
    config = LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=_unique_suffixes(linear, others, least_parts),
        target_parameters=_unique_suffixes(fused, others, least_parts) or None,
        fan_in_fan_out=any(isinstance(lm.get_submodule(name), Conv1D) for name in linear),
        task_type="CAUSAL_LM",
    )
    return get_peft_model(lm, config)


def peft_fields(peft_config: Any) -> dict[str, Any]:
    """Return a PEFT config as the setting `peft_config`: the fields that differ from their defaults, as JSON."""
    if isinstance(peft_config, Mapping):
        return dict(peft_config)
    if not isinstance(peft_config, PeftConfig):
        raise UserError(f"peft_config must be a PEFT config, such as a LoraConfig, not a {type(peft_config).__name__}.")
    defaults = type(peft_config)().to_dict()
    fields = {"peft_type": peft_config.peft_type}
    for name, value in peft_config.to_dict().items():
        if value != defaults[name] and name != "base_model_name_or_path":
            fields[name] = value
    try:
        return json.loads(json.dumps(fields, default=_sorted_set))
    except TypeError as error:
        raise UserError(f"peft_config cannot be stored with the run: {error}. Pass a PEFT model instead.") from None


def _sorted_set(value: Any) -> list[Any]:
    if not isinstance(value, set):
        raise TypeError(f"it holds a {type(value).__name__}")
    return sorted(value)


def add_adapter(lm: Any, fields: Mapping[str, Any]) -> Any:
    """Return a PEFT model with the new adapter that the setting `peft_config` describes."""
    try:
        config = get_peft_config({"peft_type": "LORA", "task_type": "CAUSAL_LM", **copy.deepcopy(fields)})
        if config.is_prompt_learning:
            raise ValueError("prompt learning adds tokens that the engine does not read")
        return get_peft_model(lm, config)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"peft_config cannot be used: {str(error).rstrip('.')}.") from None


def adapted(model: nn.Module) -> dict[str, int]:
    """Return how many layers of each short name, such as `q_proj`, have an adapter."""
    counts: Counter[str] = Counter()
    for path, module in model.named_modules():
        if not isinstance(module, BaseTunerLayer):
            continue
        parts = [part for part in path.split(".") if part != "base_layer"]
        *_, parent, name = ["", *parts]
        if weight_name := getattr(module, "parameter_name", None):
            name = f"{name}.{weight_name}"
        elif "expert" in parent:
            name = f"{parent}.{name}"
        counts[name] += 1
    return dict(counts)


def _chosen(names: set[str], target_modules: Sequence[str] | None) -> set[str]:
    """Return those of the layers' `names` that `target_modules` asks for. Each of its entries must match some."""
    if target_modules is None:
        return names - _matching(names, IGNORED_BY_VLLM)
    if list(target_modules) == [ALL_LINEAR]:
        return names
    chosen = set()
    for target in target_modules:
        matching = _matching(names, target)
        if not matching:
            short_names = sorted({name.rpartition(".")[2] for name in names})
            raise UserError(
                f"lora_target_modules has {brief(target)}, which is none of the layers that it can choose: "
                f"{', '.join(short_names)}. For routed experts set lora_experts, and for any other pass a PEFT model."
            )
        chosen |= matching
    return chosen


def _matching(names: Collection[str], target: str) -> set[str]:
    """Return the dotted names that end in `target`, or that it matches in full as a regular expression."""
    found = {name for name in names if f".{name}".endswith(f".{target}")}
    with suppress(re.error):
        found.update(filter(re.compile(target).fullmatch, names))
    return found


def _unique_suffixes(names: set[str], others: set[str], least_parts: int) -> list[str]:
    """Return each name's shortest suffix that none of `others` has. PEFT matches its targets by suffix."""
    taken = set(others)
    for other in others:
        taken.update(_suffixes(other, least_parts))
    chosen = set()
    for name in names:
        free = [suffix for suffix in _suffixes(name, least_parts) if suffix not in taken]
        chosen.add(free[0] if free else name)
    return sorted(chosen)


def _suffixes(name: str, least_parts: int) -> list[str]:
    """Return the proper suffixes of a dotted name that have at least so many parts, the shortest first."""
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(least_parts, len(parts))]
