"""The settings of a prompt tree."""

import os
from dataclasses import dataclass, field

from longstraw.specs.placement import TierBudget


@dataclass(frozen=True)
class TreeSettings:
    """The sizes and options that all spans of a tree share."""

    chunk_size: int
    page_size: int
    replay_tokens: int  # a longer response is itself read and swept in chunks
    tier_budget: TierBudget = field(default_factory=TierBudget)
    attention_budget: TierBudget | None = None  # with one, the read keeps attention's results for the sweep
    # What the spans may take of the device while sampling, which has no graph. Offloaded pages are borrowed up to it.
    sampling_bytes: int = 0
    recomputes_layers: bool = False
    siblings_share_budget: bool = True  # or else each span may take all that its ancestors leave of `tier_budget`
    offload_dir: str | os.PathLike[str] | None = None
    # Episodes have thousands of spans. Those use one file, which shrinks only when the tree closes, and a snapshot has
    # them through their `SpanIndex`.
    holds_episodes: bool = False
    # The share of the chunks that a sweep visits, on average. None is the exact sweep.
    sweep_share: float | None = None
    visible_tokens: int | None = None  # how many of each span's tokens sampling attends to; None is all
    copies_weights: bool = False  # while sampling
    cuda_graphs: bool = False  # while sampling
    entropy_has_gradient: bool = False  # in a replay
    # The whole sequence's length, for a model whose RoPE depends on it. The read of a first span may give its own.
    sequence_length: int = 0
    read_phase: str = "read"  # the name under which reads are timed and counted
    # Checking that the weights have not changed reads all trained weights. A sweep always checks. A caller who may
    # step the optimizer at any time needs it before each sample and replay too.
    checks_weights_often: bool = True
