"""A model's mean reward on held-out rows."""

from dataclasses import dataclass
from statistics import fmean

from longstraw.data.examples import Examples
from longstraw.objectives.policy import Policy
from longstraw.rewards.scoring import Scorer


@dataclass(frozen=True)
class Evaluation:
    examples: int  # those that a reward applied to
    reward: float | None


def evaluate(policy: Policy, examples: Examples, scorer: Scorer) -> Evaluation:
    """One greedy response a row, so that the score depends on the weights alone."""
    rewards = []
    with policy.monitor.phase("eval", len(examples), "rows") as progress:
        for example in examples:
            with policy.read(example) as prompt:
                (response,) = policy.sample(prompt, keys=[0], greedy=True)
            (reward,) = scorer.score(example.row, [response.ids], policy.tokenizer).totals
            if reward is not None:
                rewards.append(reward)
            progress(1)
    return Evaluation(len(rewards), fmean(rewards) if rewards else None)
