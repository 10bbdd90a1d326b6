"""Choosing the modules that get a fused forward, by comparing it numerically with each module's own."""

import inspect
import warnings
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from longstraw.models.code import CodeIndex
from longstraw.models.devices import is_out_of_memory
from longstraw.models.fused.gated import MLP_FUSION
from longstraw.models.fused.interface import Forward, Fusion
from longstraw.models.fused.lora import LORA_FUSION
from longstraw.models.fused.norm import NORM_FUSION
from longstraw.models.patching import probing, repeatable, restoring

FUSIONS = (LORA_FUSION, MLP_FUSION, NORM_FUSION)

# Of the input's tokens. The smallest show where an epsilon goes, and the largest show a clamp.
_MAGNITUDES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0, 1000.0)
_TOLERANCE = 1e-4  # relative, in fp32, where equal formulas differ by about 1e-6
# Of the outputs in bfloat16. Rounding at another step changes about a quarter of them, and a sum's order almost none.
_MOST_ROUNDED_OTHERWISE = 0.05


class _Verdict(Enum):
    FUSE = auto()
    KEEP = auto()  # it agrees, but it may do more than was compared
    LOOK_ALIKE = auto()  # a stock module with the same parts and another formula
    CHANGED = auto()  # it ought to agree and does not


class FusedForwards:
    """Finds the fused forwards of one model, and remembers the comparisons. Discard it if the model's code changes."""

    def __init__(self) -> None:
        self._verdicts: WeakKeyDictionary[nn.Module, _Verdict] = WeakKeyDictionary()
        self._has_warned = False

    def find(self, modules: Iterable[nn.Module], index: CodeIndex | None = None) -> dict[nn.Module, Forward]:
        """Return the fused forward of each module that has one. Of modules that are alike, one is compared."""
        index = index or CodeIndex()
        found = {}
        by_signature: dict[Hashable, _Verdict] = {}
        for module in modules:
            for fusion in FUSIONS:
                forward = fusion.build(module)
                if forward is None:
                    continue
                if module not in self._verdicts:
                    signature = index.signature(module)
                    if signature not in by_signature:
                        by_signature[signature] = _judge(module, fusion, index)
                    self._verdicts[module] = by_signature[signature]
                if self._verdicts[module] is _Verdict.FUSE:
                    found[module] = forward
        return found

    def changed_modules(self, lm: nn.Module) -> list[str]:
        """Return the names of the modules that `find` has left unfused because their arithmetic was changed."""
        if _Verdict.CHANGED not in self._verdicts.values():
            return []
        return [name for name, module in lm.named_modules() if self._verdicts.get(module) is _Verdict.CHANGED]

    def warn_once(self, lm: nn.Module) -> None:
        """Warn about the `changed_modules`, if there are any, the first time."""
        if self._has_warned or not (names := self.changed_modules(lm)):
            return
        self._has_warned = True
        first = f"{names[0]} ({type(lm.get_submodule(names[0])).__name__})"
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(
            f"longstraw's fused forward differs from that of {first}{others}. The model's own forward is used there, "
            "which is exact but slower.",
            stacklevel=2,
        )


def _judge(module: nn.Module, fusion: Fusion, index: CodeIndex) -> _Verdict:
    if not _agrees(module, fusion):
        has_look_alikes = fusion is not LORA_FUSION  # many families have an MLP or a norm of their own design
        is_stock = not any(map(index.is_custom, module.modules()))
        return _Verdict.LOOK_ALIKE if has_look_alikes and is_stock else _Verdict.CHANGED
    if "forward" in vars(module):  # such a wrapper is there for its side effects
        return _Verdict.KEEP
    if fusion.is_drop_in and len(inspect.signature(module.forward).parameters) != 1:
        return _Verdict.KEEP
    return _Verdict.FUSE


def _agrees(module: nn.Module, fusion: Fusion) -> bool:
    """Return whether both forwards give the same output and gradients on random weights and inputs."""
    device = next(module.parameters()).device
    if device.type == "meta":
        device = torch.device("cpu")
    try:
        with probing(device):
            fused, own = _run_both(module, fusion, device, torch.float32)
            if not all(_is_close(*pair) for pair in zip(fused, own, strict=True)):
                return False
            if not fusion.is_drop_in:
                return True
            with torch.no_grad():
                (fused_output,), (own_output,) = _run_both(module, fusion, device, torch.bfloat16)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False  # its forward needs more than the stand-ins have, so it is not the formula that was fused
    rounded_otherwise = (fused_output != own_output).float().mean().item()
    return fused_output.dtype == own_output.dtype and rounded_otherwise <= _MOST_ROUNDED_OTHERWISE


def _run_both(
    module: nn.Module, fusion: Fusion, device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the results of the fused forward, and those of the module's own."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device, dtype)

    parts, real_weights = list(module.modules()), set(module.parameters())
    with restoring(parts), repeatable(parts, "eager"):
        width = fusion.install_stand_ins(module, draw)
        magnitudes = torch.tensor(_MAGNITUDES, device=device, dtype=dtype).unsqueeze(1)
        x = draw(2, len(_MAGNITUDES), width) * magnitudes
        fused = fusion.build(module)
        assert fused is not None
        weights = [weight for weight in module.parameters() if weight not in real_weights]
        return _results(fused, x, weights), _results(module.forward, x, weights)


def _results(forward: Forward, x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return the output and, where gradients are on, the gradient of `x` and of each weight that gets one."""
    x = x.clone().requires_grad_()
    output = forward(x)
    if not torch.is_grad_enabled():
        return [output]
    slopes = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    leaves = [x, *weights]
    for leaf in leaves:
        leaf.grad = None
    (output * slopes).sum().backward()
    return [output.detach(), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    """Compare row by row, so that the large tokens do not hide the small ones."""
    if found.shape != wanted.shape:
        return False
    return bool(((found - wanted).norm(dim=-1) <= _TOLERANCE * wanted.norm(dim=-1)).all())
