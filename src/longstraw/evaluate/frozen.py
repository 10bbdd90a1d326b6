"""Loading a model for inference, inside the memory budget."""

from typing import Any

from longstraw.budget.guard import Guard
from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.model_specs.base import ModelSpec, Workload
from longstraw.parallel.groups import RankGroup
from longstraw.state.gauges import HOST, peak_bytes


def load_frozen(
    config: LongStrawConfig,
    model_spec: ModelSpec,
    tokenizer: Any,
    workload: Workload,
    terminal: Terminal,
    model: Any = None,
) -> tuple[RunContext, Guard]:
    """Load the model, unless it is given, and plan the sizes for a `workload` that does not train."""
    if config.num_gpus > 1:
        raise UserError(
            "eval, generate and serve use one device. Unset num_gpus. A run scores eval_data on all its ranks."
        )
    bound_kernel_caches()
    earlier_peak = peak_bytes(HOST)
    sizing = model_spec.size(config, model, workload)
    model_spec.require_room(sizing, terminal.warn)
    with explaining_memory("Set quantization to nf4."):
        if model is None:
            model, config = model_spec.open(config, terminal.say)
            model.requires_grad_(False)
        sizing = model_spec.resize(sizing, model, RankGroup())
    terminal.device = model.device
    guard = Guard(terminal, sizing, model.device, earlier_peak)
    return RunContext(model, tokenizer, config, guard, sizing.sizes), guard


def require_finite(model: Any) -> None:
    for name, weight in model.named_parameters():
        has_values = weight.is_floating_point() and weight.numel()
        if has_values and not all(end.isfinite() for end in weight.aminmax()):
            raise UserError(f"Its weight {name} is not finite: training had diverged.")
