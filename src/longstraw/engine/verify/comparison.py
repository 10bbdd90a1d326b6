"""One loss on one short text, by the engine and by plain autograd."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from longstraw.engine.decode.sampling import log_softmax
from longstraw.engine.gradient_sums import GradientSums
from longstraw.engine.replay import replay
from longstraw.engine.span import Span, no_progress
from longstraw.engine.sweep_sampling import SweepSampling
from longstraw.models.attach import AttachedModel
from longstraw.models.stock import as_reference

FLOAT32_TOLERANCE = 1e-4
_MOST_TOLERATED = 1e-2
# Rounding can tip a near tie between two experts or keys, in the stock model as in the engine. That spoils
# a comparison on one text, whereas a fault spoils it on all.
ATTEMPTS = 3


@dataclass(frozen=True)
class Text:
    prompt: Tensor
    responses: Tensor  # [responses, tokens]
    weights: Tensor  # of each response token's log-probability in the loss


@dataclass(frozen=True)
class Outcome:
    logprobs: Tensor
    gradients: list[Tensor | None]  # in host memory


@dataclass(frozen=True)
class Difference:
    relative_error: float  # of the gradient, as is the cosine
    cosine: float
    logprob_error: float  # the mean over tokens

    def is_within(self, tolerance: float) -> bool:
        return self.relative_error <= tolerance and self.logprob_error <= tolerance

    @classmethod
    def between(cls, found: Outcome, wanted: Outcome) -> Self:
        sums = torch.zeros(4, dtype=torch.float64)
        for pair in zip(found.gradients, wanted.gradients, strict=True):
            a, b = (torch.zeros(()) if gradient is None else gradient.double() for gradient in pair)
            sums += torch.stack([(a - b).square().sum(), (a * b).sum(), a.square().sum(), b.square().sum()])
        error, product, found_square, wanted_square = sums
        cosine = product / (found_square * wanted_square).sqrt()
        logprob_error = (found.logprobs - wanted.logprobs).abs().mean()
        return cls((error / wanted_square).sqrt().item(), cosine.item(), logprob_error.item())


def draw_text(ids: Tensor, responses: int, response_tokens: int) -> Text:
    """The end of `ids` is cut into the responses."""
    prompt, rest = ids.tensor_split([len(ids) - responses * response_tokens])
    weights = torch.randn(responses, response_tokens, generator=torch.Generator().manual_seed(0), device="cpu")
    return Text(prompt, rest.view(responses, -1), weights / weights.numel() ** 0.5)


def by_autograd(model: AttachedModel, text: Text, leaves: Sequence[Tensor]) -> Outcome:
    """The stock forward over prompt plus response, one response at a time."""
    rows = []
    with _collecting(leaves) as gradients, as_reference(model.lm), GradientSums(model.lm) as sums:
        for response, weights in zip(text.responses.to(model.device), text.weights.to(model.device), strict=True):
            ids = torch.cat([text.prompt.to(model.device), response[:-1]]).unsqueeze(0)
            logits = model.lm(input_ids=ids, use_cache=False, logits_to_keep=len(response)).logits[0, -len(response) :]
            logprobs = log_softmax(logits, 1.0).gather(1, response.unsqueeze(1)).squeeze(1)
            (logprobs * weights).sum().backward()
            sums.collect()
            rows.append(logprobs.detach().cpu())
    return Outcome(torch.stack(rows), gradients)


def float32_tolerance(model: AttachedModel, text: Text, leaves: Sequence[Tensor], wanted: Outcome) -> float:
    """Some models magnify rounding past the usual tolerance. Measure that by moving the embeddings' last bit.

    The factor allows for rounding in every later op too.
    """
    generator = torch.Generator().manual_seed(0)

    def jitter(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        steps = torch.randint(-1, 2, output.shape, generator=generator, device="cpu").to(output)
        return output * (1 + steps * torch.finfo(torch.float32).eps)

    with model.lm.get_input_embeddings().register_forward_hook(jitter):
        own = Difference.between(by_autograd(model, text, leaves), wanted).relative_error
    return max(FLOAT32_TOLERANCE, min(10 * own, _MOST_TOLERATED))


def by_engine(
    model: AttachedModel,
    text: Text,
    leaves: Sequence[Tensor],
    chunk_size: int,
    exact: bool,
    sweep_sampling: SweepSampling | None = None,
) -> Outcome:
    with _collecting(leaves) as gradients:
        span = Span(model, text.prompt[:-1], chunk_size, 2 * chunk_size, keeps_gradient=exact)
        span.read(no_progress)
        logprobs = replay(span, int(text.prompt[-1]), list(text.responses), 1.0, chunk_size).logprobs
        (logprobs * text.weights.to(model.device)).sum().backward()
        span.sweep(no_progress, sweep_sampling=sweep_sampling)
    return Outcome(logprobs.detach().cpu(), gradients)


@contextmanager
def _collecting(leaves: Sequence[Tensor]) -> Iterator[list[Any]]:
    """Yields a list that gets the leaves' new gradients. The ones they had are put back."""
    gradients: list[Any] = []
    with torch.enable_grad(), ExitStack() as undo:
        for leaf in leaves:
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        yield gradients
        gradients.extend(None if leaf.grad is None else leaf.grad.cpu() for leaf in leaves)
