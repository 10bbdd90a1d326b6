"""The planner's description of a run: its settings, its model, and its longest prompt."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from longstraw.config.settings import LongStrawConfig
from longstraw.specs.arithmetic import ceil_div
from longstraw.specs.episodes import EpisodeShape
from longstraw.specs.layers import WIDE_BYTES, LayerPlan
from longstraw.specs.parallel_layout import ParallelLayout
from longstraw.specs.placement import StateShape
from longstraw.specs.sizes import QUESTION_TOKENS, TOKENS_WORTH_A_COPY, Sizes

if TYPE_CHECKING:
    from longstraw.plan.objectives.base import ObjectivePlanning

_INFERENCE_PROMPTS = 64  # the most that are sampled together by a job that does not train
_ADAPTED_LAYERS_PER_BLOCK = 7  # roughly: four projections of attention, and three of the MLP


@dataclass(frozen=True)
class Shardable:
    """The parameters of a model that ranks can divide among them."""

    dense: int = 0  # parameters outside the routed experts
    experts: int = 0  # parameters of the routed experts
    expert_layers: int = 0
    expert_count: int = 0  # experts in each of those layers
    largest_unit: int = 0  # parameters of the largest FSDP unit, without routed experts


@dataclass(frozen=True)
class Weights:
    """The size of a whole model with its adapter. Fields count parameters, unless their names say bytes."""

    per_token: int  # the parameters of the layers' matrices that one token is multiplied by, without the adapter
    in_layers: int  # the same, but with all experts
    adapter: int  # 0 if the model's own weights are trained
    trained: int
    largest_trained: int  # the parameters in the largest trained tensor
    held_bytes: int  # the size of the loaded model
    optimizer_bytes: int
    loading_bytes: int  # held in host memory beside the weights, while they load
    graph_bytes: int  # copies of weights that one autograd graph saves
    widens_inputs: bool  # the adapter saves an fp32 copy of each layer's input
    shardable: Shardable = field(default_factory=Shardable)


@dataclass(frozen=True)
class SecondModel:
    """A teacher, or a reference model of its own. Every rank holds the whole of it."""

    layers: LayerPlan
    weights: Weights


@dataclass(frozen=True, eq=False)
class Job:
    """All that the planner knows about a run, apart from the machine."""

    config: LongStrawConfig
    layers: LayerPlan
    weights: Weights
    item_bytes: int  # the size of one element in the model's dtype
    prompt_tokens: int  # the length of the longest prompt, or of the longest supervised row
    trains: bool = True  # if False, the job only reads and samples
    recurring_tokens: int = 0  # the tokens in the documents that the run reads more than once
    given_response_tokens: int = 0  # the tokens in the longest response that a row brings, if that is known
    teacher_extra_tokens: int = 0  # how much longer the teacher's longest prompt is, or shorter
    second_model: SecondModel | None = None

    # The step

    @cached_property
    def planning(self) -> "ObjectivePlanning":
        """The part of the planner that depends on the objective."""
        return self.config.objective_spec.planning_class(self)

    @property
    def keeps_gradient(self) -> bool:
        """Whether the prompt's state has a gradient."""
        return self.trains and self.config.gradient != "detached"

    @property
    def uses_reference(self) -> bool:
        """Whether the step also runs a reference model or a teacher."""
        return self.planning.uses_reference

    @cached_property
    def reference(self) -> "Job":
        """The job as that model does it. It is this one if the layers and the prompts are the same."""
        if not (self.second_model or self.teacher_extra_tokens):
            return self
        tokens = max(1, self.prompt_tokens + self.teacher_extra_tokens)
        job = replace(self, prompt_tokens=tokens, trains=False, teacher_extra_tokens=0, second_model=None)
        if self.second_model is None:
            return job
        whole = self.config.model_copy(update={"shard_weights": False, "expert_parallel": False})
        return replace(job, config=whole, layers=self.second_model.layers, weights=self.second_model.weights)

    @property
    def reference_weight_bytes(self) -> int:
        """The bytes of weights that one rank holds for the reference model or the teacher alone."""
        if self.second_model:
            return self.second_model.weights.held_bytes
        if not (self.trains and self.uses_reference and self.planning.freezes_first_weights):
            return 0
        if self.weights.adapter:
            return WIDE_BYTES * self.weights.adapter if self.config.reference_adapter else 0
        return self.weight_bytes

    @property
    def samples(self) -> bool:
        return self.config.objective_spec.samples_responses

    @property
    def read_tokens(self) -> int:
        """The tokens of the longest prompt that the read covers. The last one is run with the responses."""
        return self.prompt_tokens - 1

    @property
    def response_tokens(self) -> int:
        """The most tokens in a response. It is 0 if the objective has none apart from its rows."""
        return self.episode.tokens if self.episode else self.planning.response_tokens

    @cached_property
    def episode(self) -> EpisodeShape | None:
        return EpisodeShape.of(self.config)

    @property
    def drawn_tokens(self) -> int:
        """The tokens of a response that are decoded, which leaves out tools' results."""
        return self.episode.drawn_tokens if self.episode else self.response_tokens

    def row_tokens(self, sizes: Sizes) -> int:
        """Return the most tokens of one response that the decoder holds."""
        return self.episode.row_tokens(sizes) if self.episode else self.response_tokens

    def episode_span_tokens(self, sizes: Sizes) -> int:
        """Return the tokens of a wave's episodes that lie in spans at one time."""
        if not self.episode:
            return 0
        are_kept = self.trains and self.response_tokens > sizes.replay_tokens
        tokens = self.response_tokens if are_kept else self.response_tokens - self.row_tokens(sizes)
        return tokens * sizes.open_prompts * self.planning.batch_sequences

    @property
    def prompts(self) -> int:
        """The prompts of one context-parallel group in a step, which is the most that could sample together."""
        if not self.trains:
            return _INFERENCE_PROMPTS
        return ceil_div(self.config.prompts_per_step, self.layout.dp_size)

    # The weights on one rank

    @cached_property
    def layout(self) -> ParallelLayout:
        return ParallelLayout.of(self.config.parallel)

    @property
    def cp_size(self) -> int:
        """The number of ranks that share each prompt."""
        return self.layout.cp_size

    @property
    def gathered_parameters(self) -> int:
        """The parameters that FSDP shards, and so gathers in each pass."""
        return self.weights.shardable.dense if self.layout.shards_weights else 0

    @property
    def sharded_parameters(self) -> int:
        """The parameters that are divided among the ranks, by FSDP or by expert parallelism."""
        divided_experts = self.weights.shardable.experts if self.layout.divides_weights else 0
        return self.gathered_parameters + divided_experts

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that one rank holds."""
        return self.weights.held_bytes - self._parameters_on_other_ranks * self.item_bytes

    @property
    def optimizer_bytes(self) -> int:
        """The bytes of gradients and optimizer state that one rank holds. An adapter is never sharded."""
        weights = self.weights
        if weights.adapter:
            return weights.optimizer_bytes
        on_other_ranks = self._parameters_on_other_ranks * weights.optimizer_bytes // max(1, weights.trained)
        return weights.optimizer_bytes - on_other_ranks

    def copied_bytes(self, on_gpu: bool) -> int:
        """Return the bytes of the copy that `merge_lora` makes. A GPU needs one only to merge in fp32."""
        if self.layout.shards_weights:
            return 0
        layer_parameters = self.weights.in_layers - self.weights.shardable.experts
        if not on_gpu:
            return (layer_parameters + self.layers.vocabulary * self.layers.hidden) * self.item_bytes
        return layer_parameters * self.item_bytes if self.weights.adapter and self.item_bytes >= WIDE_BYTES else 0

    def gains_from_copied_weights(self, on_gpu: bool) -> bool:
        is_copyable = self.copied_bytes(on_gpu) > 0 and not self.config.quantization
        return is_copyable and self.response_tokens >= TOKENS_WORTH_A_COPY

    def uses_graphs(self, on_gpu: bool) -> bool:
        """Return whether a token is decoded as one CUDA graph, once its pages are on the device."""
        may_wait = self.layers.experts_per_token > 0 and self.config.cuda_graphs == "auto"  # they do before Hopper
        return on_gpu and self.config.may_record_graphs and not may_wait

    @property
    def _parameters_on_other_ranks(self) -> int:
        return self.sharded_parameters - self.sharded_parameters // self.layout.ranks

    # Activations and state

    @cached_property
    def graph_bytes_per_token(self) -> int:
        """The bytes that autograd saves for one token, over all blocks."""
        layers = self.layers
        if self.weights.adapter:
            # Each adapted layer saves the narrow tensor between its two matrices.
            extra_elements = _ADAPTED_LAYERS_PER_BLOCK * self.config.lora_rank
        else:
            # Both trained norms save their inputs, and so does each visited expert.
            extra_elements = (2 + layers.experts_per_token) * layers.hidden
        extra_block_bytes = extra_elements * self.item_bytes
        if not self.weights.adapter:  # and so do both hyper-connections, in fp32
            extra_block_bytes += 2 * layers.stream_elements * WIDE_BYTES
        if self.weights.widens_inputs:
            # The MLP's last projection has an input of the MLP's width, and all others one of the hidden width.
            extra_block_bytes += WIDE_BYTES * ((_ADAPTED_LAYERS_PER_BLOCK - 1) * layers.hidden + layers.mlp)
        return layers.graph_bytes_per_token(self.item_bytes) + layers.mlps * extra_block_bytes

    @cached_property
    def state_bytes_per_token(self) -> int:
        """The bytes of pages for one token, over all layers and ranks."""
        return self.layers.state_bytes_per_token(self.item_bytes)

    @cached_property
    def boundary_bytes(self) -> int:
        """The bytes of recurrent state at one chunk boundary, over all layers and ranks."""
        return self.layers.boundary_bytes(self.item_bytes)

    def state_shape(self, sizes: Sizes, tokens: int, exact: bool) -> StateShape:
        """Describe the state of a span of `tokens`. With `exact`, it has a gradient."""
        return StateShape(self.layers, self.item_bytes, tokens, sizes.chunk_size, sizes.page_size, exact, self.cp_size)

    @property
    def prompts_per_document(self) -> int:
        return self.config.questions_per_document if self.trains else 1

    def open_documents(self, sizes: Sizes) -> int:
        """Return how many documents the prompts of a wave ask about."""
        return ceil_div(sizes.open_prompts, self.prompts_per_document)

    def open_tokens(self, sizes: Sizes) -> int:
        """Return the distinct tokens of a wave's prompts."""
        with_sharing = self.open_documents(sizes) * self.read_tokens + (sizes.open_prompts - 1) * QUESTION_TOKENS
        return min(with_sharing, sizes.open_prompts * self.read_tokens)

    def open_bytes(self, sizes: Sizes) -> int:
        """Return the bytes of a wave's state, in which each prompt has a last boundary."""
        shape = self.state_shape(sizes, self.open_tokens(sizes), self.keeps_gradient)
        return shape.state_bytes() + sizes.open_prompts * self.boundary_bytes

    def shares_document_between_waves(self, sizes: Sizes) -> bool:
        return (
            self.keeps_gradient
            and sizes.open_prompts < self.prompts
            and sizes.open_prompts % self.prompts_per_document > 0
        )
