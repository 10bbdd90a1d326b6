"""A job's predicted step, and the least that any one size set by hand gives. It prints a line of JSON."""

import json
import sys
from dataclasses import replace

from longstraw import LongStrawConfig, plan_run
from longstraw.budget.fitting import fit_job
from longstraw.models.load.source import find_source
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.costs.work import step_seconds

_TOKENS = [size for power in range(7, 17) for size in (2**power, 5 * 2 ** (power - 2), 3 * 2 ** (power - 1))]
BY_HAND = {
    "chunk_size": _TOKENS,
    "replay_tokens": _TOKENS,
    "kept_tokens": [0, *_TOKENS[::3]],
    "replay_batch_size": [1, 2, 4, 8],
    "sample_batch_size": [2, 4, 8, 12, 16, 24, 32, 40, 48, 64, 96, 128],
    "merge_lora": [False, True],
    "recompute_layers": [False, True],
    "keep_attention": [False, True],
}


def main(settings: str) -> None:
    config = LongStrawConfig(**json.loads(settings), dtype="bfloat16")
    plan = plan_run(config)
    source = find_source(config, None, with_weights=False)
    chosen = fit_job(source.settled(config), source, None, plan.prompt_tokens)
    by_hand = []
    for name, values in BY_HAND.items():
        for value in values:
            other = PlannedSizing(replace(chosen.job, config=chosen.config.updated({name: value})), chosen.machine)
            if other.fits:
                by_hand.append(step_seconds(other.job, other.sizes, chosen.machine.assumed_rates))
    sampling_seconds = plan.phases["sample"].seconds
    print(
        json.dumps(
            {"seconds": plan.step_seconds, "sampling_seconds": sampling_seconds, "by_hand_seconds": min(by_hand)}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
