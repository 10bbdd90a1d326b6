"""DPO's losses and metrics. Each takes `[pairs, 2]`, with the chosen completion first."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import logsigmoid

from longstraw.objectives.interface import Sums


class PairScores(NamedTuple):
    """Sums over the tokens of each completion."""

    logprobs: Tensor  # the only one with a graph
    entropy: Tensor
    mean_logit: Tensor
    is_likeliest: Tensor
    tokens: Tensor


def _margin(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


# Each takes the completions' log-ratios to the reference, their lengths and beta, and returns each pair's loss.
PREFERENCE_LOSSES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "sigmoid": lambda log_ratios, tokens, beta: -logsigmoid(beta * _margin(log_ratios)),
    "hinge": lambda log_ratios, tokens, beta: (1 - beta * _margin(log_ratios)).relu(),
    "ipo": lambda log_ratios, tokens, beta: (_margin(log_ratios / tokens) - 1 / (2 * beta)).square(),
}


def add_to_sums(sums: Counter[str], losses: Tensor, scores: PairScores, rewards: Tensor) -> None:
    totals = {
        "loss": losses,
        "entropy": scores.entropy,
        "mean_token_accuracy": scores.is_likeliest[:, 0],
        "rewards/margins": _margin(rewards),
        "rewards/accuracies": _margin(rewards) > 0,
    }
    for side, name in enumerate(("chosen", "rejected")):
        totals[f"rewards/{name}"] = rewards[:, side]
        totals[f"logps/{name}"] = scores.logprobs[:, side]
        totals[f"logits/{name}"] = scores.mean_logit[:, side]
        totals[f"tokens/{name}"] = scores.tokens[:, side]
    sums.update({name: values.detach().double().sum().item() for name, values in totals.items()})
    sums["pairs"] += len(losses)


def means_of(sums: Sums) -> dict[str, float | None]:
    """Return the metrics, under TRL's names."""
    chosen, rejected = sums["tokens/chosen"], sums["tokens/rejected"]
    counts = {"entropy": chosen + rejected, "mean_token_accuracy": chosen}
    counts |= {"logits/chosen": chosen, "logits/rejected": rejected}
    names = [name for name in sums if not name.startswith(("tokens/", "pairs"))]
    return {name: sums[name] / counts.get(name, sums["pairs"]) for name in names}
