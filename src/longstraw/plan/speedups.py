"""The sizes that spare memory is spent on, in order, each with its choices from the least up."""

from collections.abc import Callable, Sequence

from longstraw.plan.job import Job
from longstraw.specs.sizes import BATCH_TOKENS, Sizes

_TOKENS_WORTH_MERGING = 16  # of a response
_SHARE_WORTH_KEEPING = 1 / 16  # of a prompt's graphs. Less would save under 2% of a step.


def _sample_batches(job: Job, sizes: Sizes) -> Sequence[int]:
    """Several prompts sample together."""
    has_group = sizes.sample_batch_size == job.responses and not job.config.is_supervised
    return range(2 * job.responses, job.responses * job.prompts + 1, job.responses) if has_group else ()


def _replay_tokens(job: Job, sizes: Sizes) -> Sequence[int]:
    """A response or a row needs no sweep, and short rows go together."""
    if job.config.chunk_size != "auto":
        return ()
    wanted = [job.response_tokens] * job.trains
    if job.config.is_supervised:
        batch = min(job.responses * job.prompt_tokens, BATCH_TOKENS[sizes.on_gpu] * job.ranks)
        wanted = sorted([*range(0, batch, sizes.chunk_size), batch, job.prompt_tokens])
    return [count for count in wanted if count > sizes.replay_tokens]


def _merging(job: Job, sizes: Sizes) -> Sequence[int]:
    return [True] if job.merged_bytes and job.response_tokens >= _TOKENS_WORTH_MERGING else ()


def _kept_tokens(job: Job, sizes: Sizes) -> Sequence[int]:
    """Chunks need no second pass. One that has a loss does, and a graph holds its chunk's state too."""
    config, tokens = job.config, job.open_tokens(sizes)
    is_one_graph = config.is_supervised and job.prompt_tokens <= sizes.replay_tokens
    if not job.exact or is_one_graph or config.objective == "pretrain":
        return ()
    most = tokens if config.capsule_ratio is None else int(config.capsule_ratio * tokens)
    choices = [*range(sizes.chunk_size, tokens, sizes.chunk_size), tokens]
    return [count for count in choices if _SHARE_WORTH_KEEPING * job.prompt_tokens <= count <= most]


SPEED_FOR_MEMORY: dict[str, Callable[[Job, Sizes], Sequence[int]]] = {
    "sample_batch_size": _sample_batches,
    "replay_tokens": _replay_tokens,
    "merge_lora": _merging,
    "kept_tokens": _kept_tokens,
}
