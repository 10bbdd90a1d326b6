"""The run context: a model with the run's settings, sizes and ranks, from which prompt trees are made."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from longstraw.config.settings import LongStrawConfig
from longstraw.data.tokens import Ids
from longstraw.engine.batch import PromptBatch
from longstraw.engine.decode.sampling import Sampling, end_tokens
from longstraw.engine.episodes.batch import EpisodeBatch
from longstraw.engine.prefixes import PrefixTrie, PromptPath
from longstraw.engine.tree import PromptTree, WorkCounts
from longstraw.engine.tree_settings import TreeSettings
from longstraw.engine.verify.admission import attach, attach_on_all_ranks
from longstraw.models.attach import AttachedModel
from longstraw.models.devices import dtype_name
from longstraw.models.load.second_model import load_second_model
from longstraw.monitor.interface import Monitor
from longstraw.parallel.world import World
from longstraw.snapshots.step_state import StepState
from longstraw.specs.sizes import LEAST_SHARED_TOKENS, Sizes


@dataclass
class RunContext:
    """What objectives, rollout sources and evaluators work with. Every rank has one."""

    model: nn.Module
    tokenizer: Any  # a worker has one only if it must find stop strings
    config: LongStrawConfig
    monitor: Monitor
    sizes: Sizes  # they shrink if memory runs out
    world: World = field(default_factory=World)
    ends: tuple[int, ...] | None = None  # the end tokens, for a rank that may have no tokenizer
    counts: WorkCounts = field(default_factory=WorkCounts)
    step_state: StepState = field(default_factory=StepState)  # active only while a training step computes its gradient
    second_models: list[nn.Module] = field(default_factory=list)  # a teacher or a reference, once loaded

    def second_model(self, name: str) -> nn.Module:
        """Load a frozen model beside the run's, and check that the engine can run it. All ranks call this together."""
        own: Any = self.model
        with torch.random.fork_rng(devices=[]):
            model = load_second_model(name, self.config.updated({"dtype": dtype_name(own.dtype)}))
        attach_on_all_ranks(model, self.world.world_group)
        self.second_models.append(model)
        return model

    def prefix_trie(self, prompts: Iterable[Ids] = ()) -> PrefixTrie:
        trie = PrefixTrie(LEAST_SHARED_TOKENS[self.sizes.on_gpu])
        for ids in prompts:
            trie.add(ids)
        return trie

    def prompt_tree(self, model: AttachedModel | None = None, **changes: Any) -> PromptTree:
        """Return an empty tree for the current weights of `model`, or of the run's. `changes` alter its settings."""
        model = model or attach(self.model, self.world.cp_group)
        settings = TreeSettings(
            chunk_size=self.sizes.chunk_size,
            page_size=self.sizes.page_size,
            replay_tokens=self.sizes.replay_tokens,
            tier_budget=self.sizes.tier_budget,
            offload_dir=self.config.offload_dir,
            attention_budget=self.sizes.attention_budget if self.sizes.keep_attention else None,
            sampling_bytes=self.sizes.sampling_bytes,
            recomputes_layers=self.sizes.recompute_layers,
            copies_weights=self.sizes.merge_lora,
            cuda_graphs=self.sizes.on_gpu and self.config.may_record_graphs,
            entropy_has_gradient=self.config.loss.has_entropy_bonus,
            sequence_length=self.config.max_context_length or 0,
            checks_weights_often=False,
        )
        return PromptTree(model, replace(settings, **changes), self.monitor, self.counts, self.step_state)

    def sampled_length(self, path: PromptPath) -> int:
        """Return the length that a prompt and its responses count as, for a RoPE that depends on it."""
        config = self.config
        if config.vllm_server_base_url and config.max_context_length:  # a server goes by its own limit
            return config.max_context_length
        return path.tokens + config.max_completion_length

    def sampled_lengths(self, paths: Mapping[int, PromptPath]) -> dict[int, int]:
        return {number: self.sampled_length(path) for number, path in paths.items()}

    def training_batch(
        self,
        paths: Mapping[int, PromptPath],
        step: int,
        keeps_gradient: bool = True,
        skipped: Collection[int] = (),
        lengths: Mapping[int, int] | None = None,
    ) -> PromptBatch:
        """Return a step's prompts, with any approximations that the settings ask for."""
        config = self.config
        tree = self.prompt_tree(sweep_share=self._sweep_share, visible_tokens=config.sparse_sampling_tokens)
        keeps_gradient = keeps_gradient and config.gradient != "detached"
        lengths = lengths or self.sampled_lengths(paths)
        return PromptBatch(tree, paths, self.sizes, keeps_gradient, (config.seed, step), skipped, lengths)

    def inference_batch(self, paths: Mapping[int, PromptPath]) -> PromptBatch:
        """Return prompts that are only to be answered. They keep no gradient, and are attended to in full."""
        return PromptBatch(
            self.prompt_tree(), paths, self.sizes, keeps_gradient=False, lengths=self.sampled_lengths(paths)
        )

    def episode_batch(self, paths: Mapping[int, PromptPath], trains: bool) -> EpisodeBatch:
        """Return an empty tree for these rows' episodes."""
        changes: dict[str, Any] = {"sweep_share": self._sweep_share} if trains else {"attention_budget": None}
        return EpisodeBatch(self.prompt_tree(holds_episodes=True, **changes), paths, self.sizes, trains)

    def sampling(self, greedy: bool = False) -> Sampling:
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
            repetition_penalty=config.repetition_penalty,
        )

    @property
    def _sweep_share(self) -> float | None:
        return self.config.sweep_share if self.config.gradient == "sampled" else None
