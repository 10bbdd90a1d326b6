"""A model with the run's settings and sizes, and what its work has taken."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tokens import Ids
from longstraw.engine.decode.sample import Response
from longstraw.engine.decode.sampling import Sampling, end_tokens
from longstraw.engine.prefixes import PrefixTree
from longstraw.engine.span import Span
from longstraw.models.attach import AttachedModel
from longstraw.monitor.interface import Monitor
from longstraw.parallel.world import World
from longstraw.specs.passes import Pass
from longstraw.specs.placement import StateShape, TierBudget
from longstraw.specs.sizes import LEAST_SHARED_TOKENS, Sizes
from longstraw.state.tiers.base import Usage
from longstraw.state.tiers.storage import Storage


@dataclass
class RunContext:
    model: nn.Module
    tokenizer: Any
    config: LongStrawConfig
    monitor: Monitor
    sizes: Sizes  # they shrink if memory runs out
    world: World = field(default_factory=World)
    ends: tuple[int, ...] | None = None  # the end tokens, for a rank that may have no tokenizer
    usage: Usage = field(default_factory=Usage)
    tokens: Counter[str] = field(default_factory=Counter)  # of prompts: read, kept, swept and reference
    passes: list[Pass] = field(default_factory=list)  # without what the sweep computes a second time

    def restart_counts(self) -> None:
        self.usage.restart()
        self.passes.clear()
        self.tokens.clear()

    def count_responses(self, parent: Span, responses: Sequence[Response], backward: bool = False) -> None:
        tokens = sum(len(response.ids) for response in responses)
        length = -(-tokens // len(responses))
        times = tokens / length
        self.passes.append(Pass(range(parent.stop, parent.stop + length), times, times * backward, logits=1))

    def prefix_tree(self, prompts: Iterable[Ids] = ()) -> PrefixTree:
        tree = PrefixTree(LEAST_SHARED_TOKENS[self.sizes.on_gpu])
        for ids in prompts:
            tree.add(ids)
        return tree

    def shape(self, model: AttachedModel, tokens: int, keeps_gradient: bool) -> StateShape:
        return model.state_shape(tokens, self.sizes.chunk_size, self.sizes.page_size, keeps_gradient)

    def span(
        self,
        model: AttachedModel,
        ids: Ids,
        keeps_gradient: bool,
        parent: Span | None,
        room: TierBudget,
        visible_tokens: int | None = None,
    ) -> Span:
        sizes, storage = (
            (self.sizes.chunk_size, self.sizes.page_size),
            Storage(room, self.config.offload_dir, self.usage),
        )
        return Span(model, torch.from_numpy(ids), *sizes, keeps_gradient, parent, storage, visible_tokens)

    def sampling(self, greedy: bool) -> Sampling:
        config = self.config
        return Sampling(
            max_new_tokens=config.max_completion_length,
            min_new_tokens=config.min_completion_length,
            temperature=0.0 if greedy else config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=config.min_p,
            end_tokens=end_tokens(self.model, self.tokenizer) if self.ends is None else self.ends,
            stop_strings=tuple(config.stop_strings or ()),
            tokenizer=self.tokenizer,
        )
