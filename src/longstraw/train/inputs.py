"""Everything that can be checked before the weights load: data, rewards, the model's config and lengths."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Examples
from longstraw.data.order import batches_per_pass
from longstraw.data.rows import Rows
from longstraw.errors import UserError
from longstraw.models.devices import choose_device
from longstraw.models.loading import load_tokenizer
from longstraw.models.source import ModelSource, find_source
from longstraw.objectives.interface import Monitor
from longstraw.rewards.loading import RewardFunction, load_rewards
from longstraw.rewards.scoring import Scorer
from longstraw.train.run_folder import check_output_dir


@dataclass(frozen=True)
class Inputs:
    config: LongStrawConfig  # with all that these inputs decide filled in
    source: ModelSource
    tokenizer: Any
    scorer: Scorer
    train: Examples
    eval: Examples | None

    @property
    def longest_prompt(self) -> int:
        return max(self.train.longest, self.eval.longest if self.eval else 0)


def check_inputs(
    config: LongStrawConfig,
    reward_funcs: Sequence[str | RewardFunction],
    model: Any,
    tokenizer: Any,
    monitor: Monitor,
) -> Inputs:
    """`model` and `tokenizer` are the caller's own, or None."""
    if config.train_data is None:
        raise UserError("train_data is not set. Give a JSON Lines file with --train_data.")
    check_output_dir(config.output_dir)
    choose_device(config.device)
    if config.num_gpus > 1:
        raise UserError("Training runs on one device; num_gpus above 1 is for `longstraw plan`. Leave it unset.")
    rows = {name: Rows(path, name) for name in ("train_data", "eval_data") if (path := getattr(config, name))}
    scorer = _scorer(config, reward_funcs, rows["train_data"])
    for warning in (*_data_warnings(rows), *(found for checked in rows.values() for found in scorer.check(checked))):
        monitor.warn(warning)

    source = find_source(config, model)
    source.prompt_limit(config)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(tokenizer), config.trust_remote_code)
    elif tokenizer is None:
        if source.name is None:
            raise UserError("This model has no name to find its tokenizer by. Pass tokenizer= as well.")
        tokenizer = load_tokenizer(source.name, config.trust_remote_code)
    config = config.updated({"model_name": source.name, "max_context_length": source.context_length})
    model_config = source.config.get_text_config()
    examples = {name: _examples(rows[name], tokenizer, config, model_config, monitor) for name in rows}

    one_pass = batches_per_pass(len(examples["train_data"]), config.prompts_per_step) * config.num_iterations
    resolved = {
        "num_steps": config.num_steps or one_pass,
        "reward": [reward.setting for reward in scorer.rewards],
        "reward_weights": scorer.weights,
        **{name: str(Path(rows[name].location).expanduser().absolute()) for name in rows},
    }
    return Inputs(
        config.updated(resolved), source, tokenizer, scorer, examples["train_data"], examples.get("eval_data")
    )


def _data_warnings(rows: dict[str, Rows]) -> Iterator[str]:
    trained = {path.resolve() for path in rows["train_data"].files}
    for path in rows["eval_data"].files if "eval_data" in rows else ():
        if path.resolve() in trained:
            yield f"{path} is in both train_data and eval_data, so the score on it is not held out."
    first = rows["train_data"][0]
    if isinstance(context := first.columns.get("context"), str):
        texts = [first.prompt] if isinstance(first.prompt, str) else [m.get("content") or "" for m in first.prompt]
        if not any(context.strip() in text for text in texts):
            yield f"{first.source} has a 'prompt', so its 'context' goes to the rewards only. The model never sees it."


def _scorer(config: LongStrawConfig, reward_funcs: Sequence[str | RewardFunction], rows: Rows) -> Scorer:
    if reward_funcs and config.reward:
        raise UserError("Both reward_funcs and the setting reward are given. Put names and functions in reward_funcs.")
    entries = reward_funcs or config.reward
    if not entries and "answer" not in rows.columns:
        raise UserError(
            f"No reward is set, and {rows.location} has no 'answer' column to compare with. "
            "Add one, or give --reward file.py:function."
        )
    return Scorer(load_rewards(entries or ["contains"]), config.reward_weights)


def _examples(rows: Rows, tokenizer: Any, config: LongStrawConfig, model_config: Any, monitor: Monitor) -> Examples:
    with monitor.phase("tokenize", len(rows), "rows") as progress:
        examples = Examples(rows, tokenizer, config, progress)
    if examples.largest_id >= model_config.vocab_size:
        raise UserError(
            f"The tokenizer gives id {examples.largest_id:,} for {rows.location}, but the model has "
            f"{model_config.vocab_size:,} tokens. Use the model's own tokenizer."
        )
    if examples.overlong:
        action = "skipped" if config.overlong == "skip" else "cut in the middle"
        monitor.warn(
            f"{examples.overlong:,} of {len(rows):,} prompts in {rows.location} are too long and are {action}."
        )
    return examples
