"""The divergence between a student's and a teacher's next-token distributions, a few tokens at a time."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longstraw.engine.decode.sampling import log_softmax
from longstraw.engine.logprobs import entropy_of, logprob_tiles
from longstraw.state.pages import accumulation_dtype

_LEAST_LOGPROB = -1e4  # in place of -inf, whose product with a probability of 0 is not a number


def divergence(logits: Tensor, teacher_logits: Tensor, beta: float, temperature: float) -> Tensor:
    """Return each token's divergence, with a gradient for the student's `logits`, beside the student's entropy.

    `beta` 0 is KL(teacher || student), and 1 is KL(student || teacher). Between them it is the generalized
    Jensen-Shannon divergence, whose mixture has the share `beta` of the teacher.
    """
    return torch.stack(_Divergence.apply(logits, teacher_logits, beta, temperature), 1)


class _Divergence(torch.autograd.Function):
    """Holds both models' logits and the gradient in the model's type, and one tile of each in fp32."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, teacher_logits: Tensor, beta: float, temperature: float
    ) -> tuple[Tensor, ...]:
        values = logits.new_empty(len(logits), dtype=accumulation_dtype(logits.dtype))
        entropy = torch.empty_like(values)
        for rows, student in logprob_tiles(logits, temperature):
            entropy[rows] = entropy_of(student)
            teacher = log_softmax(teacher_logits[rows], temperature).clamp_(min=_LEAST_LOGPROB)
            mixture = _mixture(student.clamp_(min=_LEAST_LOGPROB), teacher, beta)
            if beta in (0, 1):
                values[rows] = _kl(student, teacher) if beta else _kl(teacher, student)
            else:
                values[rows] = beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)
        ctx.save_for_backward(logits, teacher_logits)
        ctx.beta, ctx.temperature = beta, temperature
        ctx.mark_non_differentiable(entropy)
        return values, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, teacher_logits = ctx.saved_tensors
        beta, temperature = ctx.beta, ctx.temperature
        result = torch.empty_like(logits)
        for rows, student in logprob_tiles(logits, temperature):
            teacher = log_softmax(teacher_logits[rows], temperature).clamp_(min=_LEAST_LOGPROB)
            if beta == 0:
                slope = student.exp_().sub_(teacher.exp_())
            else:  # the paths through the mixture cancel, which leaves that of KL(student || a constant)
                student.clamp_(min=_LEAST_LOGPROB)
                log_ratio = student - _mixture(student, teacher, beta)
                probabilities = student.exp_()
                kl = (probabilities * log_ratio).sum(-1, keepdim=True)
                slope = log_ratio.sub_(kl).mul_(probabilities).mul_(1 if beta == 1 else 1 - beta)
            result[rows] = slope.mul_(gradient[rows, None] / temperature)
        return result, None, None, None


def _mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return teacher if beta else student
    return torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))


def _kl(logprobs: Tensor, other: Tensor) -> Tensor:
    return (logprobs - other).mul_(logprobs.exp()).sum(-1)
