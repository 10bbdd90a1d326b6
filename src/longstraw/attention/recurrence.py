"""The fast paths of a recurrence: its makers' kernel where that is installed and agrees, and else torch's operators."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longstraw.kernels.probing import are_close
from longstraw.kernels.registry import Candidate, Case, FastPath, Package, Trial

# Its last argument is the state, `[batch, heads, ...]`. It returns the output and the last state.
Recurrence = Callable[..., tuple[Tensor, Tensor]]
SampleInputs = Callable[[Case, int, int, int], list[Tensor]]  # for so many rows, tokens and heads

_TOLERANCE = 0.05  # the libraries keep a block's intermediate results in 16 bits


class Library(NamedTuple):
    name: str
    package: Package
    kernel: Recurrence

    @property
    def candidate(self) -> Candidate[Recurrence]:
        return Candidate(self.name, lambda _: self.kernel, lambda case: case.has_tensor_cores, self.package)


def chunk_path(name: str, library: Library, in_torch: Recurrence, inputs: SampleInputs) -> FastPath[Recurrence]:
    """Return the path for many tokens. A kernel must agree in the gradients too, that of the first state among them."""

    def agrees(kernel: Recurrence, case: Case) -> bool:
        given = inputs(case, 2, 70, 2)
        return are_close(_with_gradients(kernel, given), _with_gradients(in_torch, given), _TOLERANCE)

    def trial(kernel: Recurrence, case: Case) -> Trial:
        """Count the FLOPs of the plain recurrence, and twice as many for its backward pass."""
        tokens, heads = (4096, 32) if case.on_gpu else (512, 2)
        flops = 3 * 6 * tokens * heads * case.width * case.value_width
        return Trial(flops, "FLOP", partial(_with_gradients, kernel, inputs(case, 1, tokens, heads)))

    return FastPath(name, [library.candidate], Candidate("torch's operators", lambda _: in_torch), agrees, trial)


def step_path(
    name: str, library: Library, in_place: Recurrence, in_torch: Recurrence, inputs: SampleInputs
) -> FastPath[Recurrence]:
    """Return the path for one token with no gradient, whose kernels may overwrite the state."""

    def agrees(kernel: Recurrence, case: Case) -> bool:
        return are_close(kernel(*inputs(case, 3, 1, 2)), in_torch(*inputs(case, 3, 1, 2)), _TOLERANCE)

    def trial(kernel: Recurrence, case: Case) -> Trial:
        given = inputs(case, 64 if case.on_gpu else 8, 1, 32)
        return Trial(2 * given[-1].nbytes, "B", partial(kernel, *given))

    reference = Candidate("torch's operators", lambda _: in_place)
    return FastPath(f"{name} while decoding", [library.candidate], reference, agrees, trial)


@torch.enable_grad()
def _with_gradients(kernel: Recurrence, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """Return the results and the inputs' gradients, with a gradient for the last state too."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = kernel(*inputs)
    slopes = [torch.arange(each.numel(), device=each.device).cos().view(each.shape).to(each.dtype) for each in outputs]
    return (*outputs, *torch.autograd.grad(outputs, inputs, slopes))
