"""Loading a model to use it as it is, inside the memory budget."""

from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.objectives.policy import Policy
from longstraw.parallel.team import Team
from longstraw.runtime.blueprints import Blueprint, Demand
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.state.gauges import HOST, peak_bytes


def load_frozen(
    config: LongStrawConfig, blueprint: Blueprint, tokenizer: Any, longest: int, terminal: Terminal
) -> tuple[Policy, Guard]:
    if config.num_gpus > 1:
        raise UserError("eval and generate use one device. Unset num_gpus. A run scores eval_data on all its ranks.")
    bound_kernel_caches()
    earlier_peak, sizing = peak_bytes(HOST), blueprint.size(config, None, Demand(longest, trains=False))
    blueprint.require_room(sizing, terminal.warn)
    with explaining_memory("Set quantization to nf4."):
        model, config = blueprint.open(config, terminal.say)
        sizing = blueprint.resize(sizing, model.requires_grad_(False), Team())
    terminal.device = model.device
    guard = Guard(terminal, sizing, model.device, earlier_peak)
    return Policy(model, tokenizer, config, guard, sizing.sizes), guard


def require_finite(model: Any) -> None:
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and weight.numel() and not all(end.isfinite() for end in weight.aminmax()):
            raise UserError(f"Its weight {name} is not finite: training had diverged.")
