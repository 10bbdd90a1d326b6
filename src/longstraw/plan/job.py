"""All that the planner knows of a run: its settings, its model, and its longest prompt."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property

from longstraw.config.settings import LongStrawConfig
from longstraw.specs.layers import LayerPlan
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.specs.placement import Placement, StateShape, TierBudget
from longstraw.specs.sizes import QUESTION_TOKENS, Sizes

_ANSWERED_AT_ONCE = 64  # prompts


@dataclass(frozen=True)
class Shardable:
    """The numbers of a model that ranks can divide."""

    dense: int = 0
    experts: int = 0
    expert_layers: int = 0
    expert_count: int = 0  # in each
    largest_unit: int = 0  # of those that are gathered together
    largest_dense_unit: int = 0


@dataclass(frozen=True)
class Weights:
    """A model with its adapter. Sizes count numbers, unless they say bytes."""

    per_token: int  # the layers' matrices that a token is multiplied by, without the adapter
    in_layers: int  # the same with all experts
    adapter: int
    trained: int
    largest_trained: int
    held_bytes: int
    optimizer_bytes: int
    loading_bytes: int  # held for a moment beside the weights, in host memory
    graph_bytes: int  # copies of weights that a graph saves
    widens_inputs: bool  # the adapter saves an fp32 copy of each layer's input
    shardable: Shardable = field(default_factory=Shardable)


@dataclass(frozen=True)
class Job:
    config: LongStrawConfig
    layers: LayerPlan
    weights: Weights
    item_bytes: int
    prompt_tokens: int
    trains: bool = True  # or else it only reads and samples
    recurring_tokens: int = 0  # of the documents that the run reads more than once

    @property
    def exact(self) -> bool:
        """Whether the prompt's state has a gradient."""
        return self.trains and self.config.gradient != "detached"

    @cached_property
    def layout(self) -> ParallelLayout:
        return ParallelLayout.of(self.config)

    @property
    def ranks(self) -> int:
        """That share each prompt."""
        return self.layout.cp_size

    @property
    def sharded(self) -> int:
        """The numbers that each pass gathers."""
        model = self.weights.shardable
        return (model.dense + model.experts * (not self.layout.expert_parallel)) * self.layout.shards_weights

    @property
    def spread(self) -> int:
        return self.sharded + self.weights.shardable.experts * self.layout.expert_parallel

    @property
    def held_bytes(self) -> int:
        """Of weights on one rank, as is the next of the optimizer."""
        return self.weights.held_bytes - self._elsewhere * self.item_bytes

    @property
    def optimizer_bytes(self) -> int:
        weights = self.weights
        elsewhere = 0 if weights.adapter else self._elsewhere * weights.optimizer_bytes // max(1, weights.trained)
        return weights.optimizer_bytes - elsewhere

    @property
    def _elsewhere(self) -> int:
        return self.spread - self.spread // self.layout.ranks

    @property
    def responses(self) -> int:
        """That could go in one batch. Given rows take their place, and the longest that of the prompt."""
        if self.config.is_supervised:
            return -(-self.config.rows_per_batch // self.layout.dp_size)
        return self.config.num_generations if self.trains else self.config.eval_responses

    @property
    def prompts(self) -> int:
        """The most that could sample together, on one team."""
        return -(-self.config.prompts_per_step // self.layout.dp_size) if self.trains else _ANSWERED_AT_ONCE

    @property
    def response_tokens(self) -> int:
        return self.config.reserved_tokens

    @property
    def merged_bytes(self) -> int:
        """The copy of the adapted weights that sampling can use. There is none in 16 bits, or of shards."""
        can_merge = self.weights.adapter and self.item_bytes >= 4 and not self.layout.shards_weights
        return self.weights.per_token * self.item_bytes if can_merge else 0

    def graph_bytes_per_token(self) -> int:
        layers = self.layers
        widened = 4 * (6 * layers.hidden + layers.mlp) if self.weights.widens_inputs else 0
        # An adapter saves its narrow middle for about seven layers; a trained norm or expert saves its input.
        extra = 7 * self.config.lora_rank if self.weights.adapter else (2 + layers.experts_per_token) * layers.hidden
        return layers.graph_bytes_per_token(self.item_bytes) + layers.blocks * (widened + extra * self.item_bytes)

    def shape(self, sizes: Sizes, tokens: int, exact: bool) -> StateShape:
        return StateShape(self.layers, self.item_bytes, tokens, sizes.chunk_size, sizes.page_size, exact, self.ranks)

    def open_prompts(self, sizes: Sizes) -> int:
        return 1 if self.config.is_supervised else min(max(1, sizes.sample_batch_size // self.responses), self.prompts)

    def open_tokens(self, sizes: Sizes) -> int:
        """Of the prompts that are open at once."""
        return sum(placement.shape.tokens for placement in self.placements(sizes)[: 1 + (self.open_prompts(sizes) > 1)])

    def most_open_tokens(self, sizes: Sizes) -> int:
        """The same where there is room for every document."""
        prompts, tokens = self.open_prompts(sizes), self.prompt_tokens - 1
        documents = -(-prompts // (self.config.questions_per_document if self.trains else 1))
        return min(documents * tokens + (prompts - 1) * QUESTION_TOKENS, prompts * tokens)

    def placements(self, sizes: Sizes) -> list[Placement]:
        """The spans that hold state at the peak, the prompt first. Each gets the room that the others leave."""
        found = [sizes.tier_budget.assign_tiers(self.shape(sizes, self.prompt_tokens - 1, self.exact))]
        room = sizes.tier_budget.remaining_after(found[0].bytes_with_gradient)
        if self.open_prompts(sizes) > 1:
            found.append(room.assign_tiers(self.shape(sizes, self._other_tokens(sizes, room), self.exact)))
            room = room.remaining_after(found[-1].bytes_with_gradient)
        if self.trains and self.response_tokens > sizes.replay_tokens:
            found.append(room.assign_tiers(self.shape(sizes, self.response_tokens, True)))
        if self.trains and self.config.beta:
            most = self._most_held(
                sizes, sizes.reference_tier_budget, self.prompt_tokens + self.recurring_tokens, False
            )
            found.append(
                sizes.reference_tier_budget.assign_tiers(self.shape(sizes, max(self.prompt_tokens - 1, most), False))
            )
        return found

    def _other_tokens(self, sizes: Sizes, room: TierBudget) -> int:
        """Of the prompts that are open beside the longest: their questions, and whole documents while they fit."""
        questions = (self.open_prompts(sizes) - 1) * min(self.prompt_tokens - 1, QUESTION_TOKENS)
        wanted = self.most_open_tokens(sizes) - (self.prompt_tokens - 1)
        return max(questions, self._most_held(sizes, room, wanted, self.exact))

    def _most_held(self, sizes: Sizes, room: TierBudget, tokens: int, exact: bool) -> int:
        def overflows(count: int) -> bool:
            return not room.fits_on_device(self.shape(sizes, count, exact).bytes_with_gradient())

        return bisect_left(range(1, tokens + 1), True, key=overflows) if overflows(tokens) else tokens
