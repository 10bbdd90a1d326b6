"""The sizes that trade spare memory for speed, and the values of each that are worth trying."""

from collections.abc import Callable, Sequence

from longstraw.plan.job import Job
from longstraw.specs.sizes import Sizes

_RESPONSE_TOKENS_WORTH_MERGING = 16
# The least share of a prompt's graphs that is worth keeping. Less would save under 2% of a step.
_SHARE_WORTH_KEEPING = 1 / 16


def _sample_batch_size_choices(job: Job, sizes: Sizes) -> Sequence[int]:
    return job.planning.faster_sample_batch_sizes(sizes)


def _replay_tokens_choices(job: Job, sizes: Sizes) -> Sequence[int]:
    """Return the larger graphs that would help. A `chunk_size` that the user set limits every graph."""
    if job.config.chunk_size != "auto":
        return ()
    return [tokens for tokens in job.planning.useful_replay_tokens(sizes) if tokens > sizes.replay_tokens]


def _merge_lora_choices(job: Job, sizes: Sizes) -> Sequence[int]:
    if job.merged_bytes and job.response_tokens >= _RESPONSE_TOKENS_WORTH_MERGING:
        return [True]
    return ()


def _kept_tokens_choices(job: Job, sizes: Sizes) -> Sequence[int]:
    """Return whole numbers of chunks. A kept graph holds its chunk's state too, so `capsule_ratio` limits them."""
    if not (job.exact and job.planning.gains_from_kept_graphs(sizes)):
        return ()
    open_tokens = job.open_tokens(sizes)
    least = _SHARE_WORTH_KEEPING * job.prompt_tokens
    most = open_tokens
    if job.config.capsule_ratio is not None:
        most = int(job.config.capsule_ratio * open_tokens)
    choices = [*range(sizes.chunk_size, open_tokens, sizes.chunk_size), open_tokens]
    return [tokens for tokens in choices if least <= tokens <= most]


# Spare memory goes to these fields of `Sizes` in this order. Each function gives the values to try, in rising order.
SPEEDUPS: dict[str, Callable[[Job, Sizes], Sequence[int]]] = {
    "sample_batch_size": _sample_batch_size_choices,
    "replay_tokens": _replay_tokens_choices,
    "merge_lora": _merge_lora_choices,
    "kept_tokens": _kept_tokens_choices,
}
