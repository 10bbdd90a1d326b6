"""All that the planner knows of a run: its settings, its model, and its longest prompt."""

from dataclasses import dataclass

from longstraw.config.settings import LongStrawConfig
from longstraw.plan.layers import LayerPlan
from longstraw.plan.placement import Placement, StateShape
from longstraw.plan.sizes import Sizes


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


@dataclass(frozen=True)
class Job:
    config: LongStrawConfig
    layers: LayerPlan
    weights: Weights
    item_bytes: int
    prompt_tokens: int
    trains: bool = True  # or else it only reads and samples

    @property
    def exact(self) -> bool:
        return self.trains and self.config.gradient == "exact"

    @property
    def ranks(self) -> int:
        return self.config.num_gpus

    @property
    def responses(self) -> int:
        return self.config.num_generations if self.trains else self.config.eval_responses

    @property
    def response_tokens(self) -> int:
        return self.config.max_completion_length

    def graph_bytes_per_token(self) -> int:
        layers = self.layers
        widened = 4 * (6 * layers.hidden + layers.mlp) if self.weights.widens_inputs else 0
        # An adapter saves its narrow middle for about seven layers; a trained norm or expert saves its input.
        extra = 7 * self.config.lora_rank if self.weights.adapter else (2 + layers.experts_per_token) * layers.hidden
        return layers.graph_bytes_per_token(self.item_bytes) + layers.blocks * (widened + extra * self.item_bytes)

    def placements(self, sizes: Sizes) -> list[Placement]:
        """The spans that hold state at the peak, the prompt first. Each gets the room that the others leave."""
        spans = [(self.prompt_tokens - 1, self.exact)]
        if (
            self.trains and self.config.beta and not self.exact
        ):  # beside an exact prompt, it takes the room of the gradient to come
            spans.append((self.prompt_tokens - 1, False))
        if self.trains and self.response_tokens > sizes.chunk_size:
            spans.append((self.response_tokens, True))
        found, room = [], sizes.room
        for tokens, exact in spans:
            shape = StateShape(
                self.layers, self.item_bytes, tokens, sizes.chunk_size, sizes.page_size, exact, self.ranks
            )
            found.append(room.place(shape))
            room = room.less(found[-1].bytes_with_gradient)
        return found
