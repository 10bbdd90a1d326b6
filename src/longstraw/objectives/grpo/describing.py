"""Describing GRPO's data and rewards, for `longstraw check` and for the start of a run."""

from typing import Any

import numpy as np

from longstraw.agents.scoring import harness_of
from longstraw.data.examples import Examples
from longstraw.data.rows import Rows
from longstraw.objectives.grpo.data import RewardData
from longstraw.objectives.sets import SHOWN_TOKENS, decode_ends, describe_lengths
from longstraw.rewards.conventions import USUAL

_SHOWN_CHARACTERS = 4 * SHOWN_TOKENS  # from each end of a long prompt


def describe_episodes(data: RewardData) -> str | None:
    harness = harness_of(data.scorer)
    return harness.describe() if harness else None


def describe_rewards(data: RewardData) -> str:
    names = [reward.name for reward in data.scorer.rewards]
    harness = harness_of(data.scorer)
    if harness and harness.reward_names:
        return ", ".join([*names, *(f"that of {name}" for name in harness.reward_names)])
    if not names:
        return "the rows' own" if "rollouts" in data.config.objective_spec.scopes else "none"
    by_layout: set[str] = set()
    for rows in data.sets:
        by_layout.update(filter(None, rows.usual_rewards))
    usual = f"{USUAL} ({', '.join(sorted(by_layout))})"
    text = ", ".join(usual if name == USUAL else name for name in names)
    if data.reward_was_unset and names != [USUAL]:
        text += " (the usual one for this layout)"
    return text


def describe_rows(rows: Rows, unusable: int) -> dict[str, Any]:
    """Count what the rows hold. `unusable` of them were read, but failed a later check."""
    return {
        "location": rows.location,
        "layout": ", ".join(name for name, _ in rows.layouts.most_common()),
        "examples": len(rows) - unusable,
        "documents": len(np.unique(rows.fingerprints.documents())),
        "duplicates": rows.fingerprints.repeats(),
        "bad_rows": rows.bad.count + unusable,
        "with_responses": rows.num_supplied,
    }


def describe_examples(examples: Examples) -> dict[str, Any]:
    return {
        **describe_rows(examples.rows, examples.bad.count),
        "examples": len(examples),
        "documents": len(np.unique(examples.documents())),
        "overlong": examples.overlong,
        **describe_lengths(examples.lengths, examples.longest),
    }


def first_prompt(examples: Examples, tokenizer: Any, most_tokens: int) -> str:
    """Return the first prompt that fits, decoded from the ids that the model would get."""
    fitting = np.flatnonzero(examples.lengths <= most_tokens)
    if not len(fitting):
        return first_prompt_untokenized(examples.rows)
    return decode_ends(examples[int(fitting[0])].prompt_ids.tolist(), tokenizer)


def first_prompt_untokenized(rows: Rows) -> str:
    text = "\n".join(rows[0].texts)
    if len(text) <= 3 * _SHOWN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]} [...] {text[-_SHOWN_CHARACTERS:]}"
