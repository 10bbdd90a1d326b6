"""Everything that can be checked before the weights load: data, rewards, the model's config and lengths."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Examples
from longstraw.data.order import batches_per_pass
from longstraw.errors import UserError
from longstraw.models.devices import choose_device
from longstraw.models.loading import load_tokenizer
from longstraw.models.source import ModelSource, find_source
from longstraw.objectives.interface import Monitor
from longstraw.parallel.crew import require_devices
from longstraw.plan.layout import Layout
from longstraw.rewards.conventions import RewardFunction
from longstraw.rewards.trials import Trial
from longstraw.runtime.data import Data, Tokenized, read_data, tokenize_data, try_on_made_up_responses
from longstraw.train.tensor_files import require_compression
from longstraw.train.tracking.tracking import require_clients


@dataclass(frozen=True)
class Inputs:
    config: LongStrawConfig  # with all that these inputs decide filled in
    source: ModelSource
    tokenizer: Any
    data: Data
    tokenized: Tokenized
    trials: dict[str, dict[str, Trial]]

    @property
    def train(self) -> Examples:
        assert self.tokenized.train is not None
        return self.tokenized.train

    @property
    def recurring_tokens(self) -> int:
        """Of the documents that several rows ask about, or that the run comes back to, each counted once."""
        examples, config = self.tokenized.train, self.config
        if not examples:
            return 0
        _, first_rows, counts = np.unique(examples.documents(), return_index=True, return_counts=True)
        passes = (
            (config.num_steps or 0) / config.num_iterations / batches_per_pass(len(examples), config.prompts_per_step)
        )
        return int(examples.lengths[first_rows[(counts > 1) | (passes > 1)]].sum())

    def require_room(self) -> None:
        for examples in self.tokenized.sets:
            examples.require_room()


def check_settings(config: LongStrawConfig) -> None:
    if config.train_data is None:
        raise UserError("train_data is not set. Give a file, a folder or a hub data set with --train_data.")
    if config.compress_checkpoints:
        require_compression()
    require_clients(config)
    choose_device(config.device)
    require_devices(config)
    Layout.of(config)
    if config.eval_steps and not (config.eval_data or config.eval_fraction):
        raise UserError("eval_steps is set, but there is nothing to score. Give eval_data or eval_fraction.")


def check_inputs(
    config: LongStrawConfig,
    reward_funcs: Sequence[str | RewardFunction],
    model: Any,
    tokenizer: Any,
    monitor: Monitor,
    given: Mapping[str, Any] | None = None,
) -> Inputs:
    """`model` and `tokenizer` are the caller's own, or None. Call `require_room` on the result before training."""
    data = read_data(config, reward_funcs, monitor, given)
    source = find_source(config, model)
    config = source.settled(data.config)
    source.prompt_limit(config)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(tokenizer), config.trust_remote_code)
    elif tokenizer is None:
        tokenizer = source.load_tokenizer(config)
    tokenized = tokenize_data(data, tokenizer, config, source.config.get_text_config().vocab_size, monitor)
    trials = try_on_made_up_responses(data, tokenizer, monitor)
    one_pass = batches_per_pass(len(tokenized.train or ()), config.prompts_per_step) * config.num_iterations
    if config.profile and max(config.profile) > (steps := config.num_steps or one_pass):
        monitor.warn(f"profile names step {max(config.profile):,}, but the run ends at step {steps:,}.")
    return Inputs(
        config.updated({"num_steps": config.num_steps or one_pass or None}), source, tokenizer, data, tokenized, trials
    )
