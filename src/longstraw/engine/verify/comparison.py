"""Computing one loss on one short text twice: with the engine, and with plain autograd on the stock model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from longstraw.engine.decode.sampling import log_softmax
from longstraw.engine.gradient_sums import GradientSums
from longstraw.engine.tree import PromptTree
from longstraw.engine.tree_settings import TreeSettings
from longstraw.models.attach import AttachedModel
from longstraw.models.stock import as_reference

FLOAT32_TOLERANCE = 1e-4
_LARGEST_TOLERANCE = 1e-2
# Rounding can tip a near tie between two experts or keys, in the stock model as in the engine. That spoils
# a comparison on one text, whereas a fault spoils it on all.
ATTEMPTS = 3


@dataclass(frozen=True)
class CheckText:
    """A prompt and its responses, as token ids."""

    prompt: Tensor
    responses: Tensor  # [responses, tokens]
    weights: Tensor  # the weight of each response token's log-probability in the loss


@dataclass(frozen=True)
class Outcome:
    """The responses' log-probabilities, and the gradient of each leaf that was asked for, in host memory."""

    logprobs: Tensor
    gradients: list[Tensor | None]


@dataclass(frozen=True)
class Difference:
    """How far one outcome is from another."""

    relative_error: float  # the norm of the gradients' difference, over that of the wanted gradient
    cosine: float  # between the gradients
    logprob_error: float  # the mean over tokens

    def is_within(self, tolerance: float) -> bool:
        return self.relative_error <= tolerance and self.logprob_error <= tolerance

    @classmethod
    def between(cls, found: Outcome, wanted: Outcome, leaves: slice = slice(None)) -> Self:
        """Compare two outcomes. The gradients of the chosen `leaves` count as one vector."""
        sums = torch.zeros(4, dtype=torch.float64)
        for found_gradient, wanted_gradient in zip(found.gradients[leaves], wanted.gradients[leaves], strict=True):
            a, b = _in_float64(found_gradient), _in_float64(wanted_gradient)
            sums += torch.stack([(a - b).square().sum(), (a * b).sum(), a.square().sum(), b.square().sum()])
        error_square, product, found_square, wanted_square = sums
        relative_error = (error_square / wanted_square).sqrt().item() if error_square else 0.0
        cosine = product / (found_square * wanted_square).sqrt()
        logprob_error = (found.logprobs - wanted.logprobs).abs().mean()
        return cls(relative_error, cosine.item(), logprob_error.item())


def _in_float64(gradient: Tensor | None) -> Tensor:
    return torch.zeros(()) if gradient is None else gradient.double()


def draw_text(ids: Tensor, responses: int, response_tokens: int) -> CheckText:
    """Cut the end of `ids` into responses, and draw the weight of each of their tokens."""
    prompt, rest = ids.tensor_split([len(ids) - responses * response_tokens])
    weights = torch.randn(responses, response_tokens, generator=torch.Generator().manual_seed(0), device="cpu")
    return CheckText(prompt, rest.view(responses, -1), weights / weights.numel() ** 0.5)


def by_autograd(model: AttachedModel, text: CheckText, leaves: Sequence[Tensor]) -> Outcome:
    """Run the model as its owner would, over the prompt plus one response at a time."""
    rows = []
    with _collecting(leaves) as gradients, as_reference(model.lm), GradientSums(model.lm) as sums:
        for response, weights in zip(text.responses.to(model.device), text.weights.to(model.device), strict=True):
            ids = torch.cat([text.prompt.to(model.device), response[:-1]]).unsqueeze(0)
            output = model.outermost(input_ids=ids, use_cache=False, logits_to_keep=len(response), return_dict=True)
            logits = output.logits[0, -len(response) :]
            logprobs = log_softmax(logits, 1.0).gather(1, response.unsqueeze(1)).squeeze(1)
            (logprobs * weights).sum().backward()
            sums.collect()
            rows.append(logprobs.detach().cpu())
    return Outcome(torch.stack(rows), gradients)


def float32_tolerance(model: AttachedModel, text: CheckText, leaves: Sequence[Tensor], wanted: Outcome) -> float:
    """Return a tolerance that allows for how much this model magnifies rounding.

    That is measured by changing the last bit of the embeddings. The factor allows for rounding in every later op too.
    """
    generator = torch.Generator().manual_seed(0)

    def jitter(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        steps = torch.randint(-1, 2, output.shape, generator=generator, device="cpu").to(output)
        return output * (1 + steps * torch.finfo(torch.float32).eps)

    with model.lm.get_input_embeddings().register_forward_hook(jitter):
        own_error = Difference.between(by_autograd(model, text, leaves), wanted).relative_error
    return max(FLOAT32_TOLERANCE, min(10 * own_error, _LARGEST_TOLERANCE))


def by_engine(
    model: AttachedModel,
    text: CheckText,
    leaves: Sequence[Tensor],
    chunk_size: int,
    exact: bool,
    sweep_share: float | None = None,
    seed: int = 0,
) -> Outcome:
    """Read the prompt, replay the responses and sweep. Unless `exact`, the prompt's state is a constant."""
    settings = TreeSettings(chunk_size, page_size=2 * chunk_size, replay_tokens=chunk_size, sweep_share=sweep_share)
    with _collecting(leaves) as gradients, closing(PromptTree(model, settings)) as tree:
        length = len(text.prompt) + text.responses.size(1) - 1
        span = tree.read(text.prompt[:-1], keeps_gradient=exact, sequence_length=length)
        logprobs = tree.replay(span, int(text.prompt[-1]), list(text.responses), 1.0).logprobs
        (logprobs * text.weights.to(model.device)).sum().backward()
        tree.sweep(span, seed)
    return Outcome(logprobs.detach().cpu(), gradients)


@contextmanager
def _collecting(leaves: Sequence[Tensor]) -> Iterator[list[Any]]:
    """Yield a list that gets the leaves' new gradients on exit. The gradients that they had are put back."""
    gradients: list[Any] = []
    with torch.enable_grad(), ExitStack() as undo:
        for leaf in leaves:
            undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        yield gradients
        for leaf in leaves:
            gradients.append(None if leaf.grad is None else leaf.grad.cpu())
