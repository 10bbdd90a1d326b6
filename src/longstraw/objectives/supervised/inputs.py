"""The inputs of a supervised objective."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from longstraw.config.settings import LongStrawConfig
from longstraw.config.uses import sampling_settings
from longstraw.data.conversation.template import with_template_date
from longstraw.data.conversation.token_tree import Mask, TokenTree
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.timetable import Timetable
from longstraw.data.tokens import Ids
from longstraw.models.load.second_model import with_second_model_checked
from longstraw.models.support import causal_lm
from longstraw.monitor.interface import Monitor
from longstraw.objectives.inputs import (
    EvalData,
    Inputs,
    Inspection,
    UserInputs,
    match_random_model,
    named_sets,
    with_num_steps,
    without_unused_train_data,
)
from longstraw.objectives.model_specs.base import find_model_spec
from longstraw.objectives.sample_response import sample_response
from longstraw.objectives.sets import decode_ends, describe_lengths, percent_progress, with_chosen_device
from longstraw.objectives.supervised.balancing import balancing_weight
from longstraw.objectives.supervised.data import SupervisedData
from longstraw.objectives.supervised.objective import ReadingContext, supervised_class

_SHOWN_STRETCHES = 16  # the most stretches of trained or untrained tokens that are shown
_SHOWN_BRANCHES = 4
_SHOWN_BEFORE_A_BRANCH = 24  # tokens


@dataclass(frozen=True)
class SupervisedInputs(Inputs):
    @classmethod
    def read(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Self:
        given.require_no_rewards(config)
        unused = sampling_settings(config)
        if unused and not (config.sample_prompts or config.sample_steps):
            monitor.warn(f"{unused[0]} is only for samples, and this run draws none. It does not affect training.")

        model_spec = find_model_spec(config, given.model)
        new_tokenizer = _train_tokenizer(config, given, model_spec.source, monitor)
        tokenizer = new_tokenizer or given.tokenizer_for(config, model_spec.source)
        config, model_spec = match_random_model(config, model_spec, given, tokenizer, is_new=bool(new_tokenizer))

        source = model_spec.source
        if "chat" in config.objective_spec.scopes:
            config = with_template_date(config, tokenizer)
        data = SupervisedData.read(source.settled(config), source, tokenizer, monitor, given.rows, config.seed)
        longest = max(examples.longest for examples in named_sets(data.train, data.evals).values())
        config = with_second_model_checked(data.config, source, tokenizer, longest)
        if not config.finds_batch_size:  # or else the number of steps waits for the probe
            config = with_num_steps(config, len(data.train or ()), monitor)
        return cls(config, model_spec, tokenizer, data.train, data.evals)

    @classmethod
    def inspect(cls, config: LongStrawConfig, given: UserInputs, monitor: Monitor) -> Inspection:
        inputs = cls.read(config, given, monitor)
        sets = {name: _describe(examples) for name, examples in named_sets(inputs.train, inputs.evals).items()}
        first_example = inputs.show(inputs.sets[0][0])
        conversation = inputs.sets[0].first_conversation
        response = sample_response(conversation, inputs.tokenizer, inputs.config) if conversation else None
        return Inspection(inputs, sets, first_example, f"none, as {config.objective} has a loss", response=response)

    @classmethod
    def eval_data(
        cls, config: LongStrawConfig, given: UserInputs, seed: int, inherited: Collection[str], monitor: Monitor
    ) -> EvalData:
        return SupervisedEvalData(given.rows, seed, monitor)

    def show(self, example: Arrays) -> str:
        return _show(example, self.tokenizer)

    def description(self, config: LongStrawConfig) -> dict[str, str]:
        rows = f"{config.prompts_per_step:,} rows"
        if config.accumulation_schedule:
            rows += ", at first"
        epochs = Timetable(config, len(self.train)).epochs(config.num_steps or 0)
        return {
            "objective": config.objective,
            "num_steps": f"{config.num_steps:,}, for {epochs:.3g} passes; each of {rows}",
            "batch_size": f"{config.rows_per_batch:,}",
        }

    def model_notes(self, config: LongStrawConfig, model: Any) -> dict[str, str]:
        lm = causal_lm(model)
        text_config = lm.config.get_text_config()
        notes = {}
        if any(value for name, value in text_config.to_dict().items() if "drop" in name):
            notes["dropout"] = "off, though the model's config has some: a chunk must come out the same twice"
        if hasattr(text_config, "router_aux_loss_coef") and "next_token" in config.objective_spec.scopes:
            notes["balancing_weight"] = f"{balancing_weight(lm, config):g}"
        return notes

    @property
    def facts(self) -> dict[str, Any]:
        return {"rows_were_plain_text": self.train.is_plain_text}

    @property
    def longest_example(self) -> list[Arrays]:
        return [self.train[int(self.train.lengths.argmax())]]


class SupervisedEvalData(EvalData):
    def __init__(self, given: Mapping[str, Any], seed: int, monitor: Monitor) -> None:
        self._given = given
        self._seed = seed
        self._monitor = monitor

    def examples(self, config: LongStrawConfig, source: Any, tokenizer: Any) -> Mapping[str, ArraySet]:
        config = without_unused_train_data(config)
        sets = SupervisedData.read(config, source, tokenizer, self._monitor, self._given, self._seed).evals
        with_second_model_checked(config, source, tokenizer, max(examples.longest for examples in sets.values()))
        return sets


def _train_tokenizer(config: LongStrawConfig, given: UserInputs, source: Any, monitor: Monitor) -> Any:
    """Return a tokenizer that the objective made from the training data, or None if there is one already."""
    if given.tokenizer is not None or config.tokenizer_name or not config.train_data:
        return None
    with percent_progress(monitor, "tokenizer") as progress:
        data = given.rows.get("train_data", config.train_data)
        reading = ReadingContext(with_chosen_device(config), source, None, progress)
        return supervised_class(config).new_tokenizer(data, reading)


def _describe(examples: ArraySet) -> dict[str, Any]:
    description = {
        "location": examples.location,
        "layout": examples.layout,
        "examples": len(examples),
        "documents": len(np.unique(examples.documents())),
        "duplicates": len(examples) - len(np.unique(examples.digests)),
    }
    if examples.longest > 1:
        description |= describe_lengths(examples.lengths, examples.longest)
    return description


def _show(example: Arrays, tokenizer: Any) -> str:
    """Return an example's text, with what is trained in double brackets unless that is all of it."""
    if "ids" not in example:
        return ", ".join(f"{name} {list(array.shape)}" for name, array in example.items() if name != "index")
    if "trained" not in example:
        return decode_ends(example["ids"].tolist(), tokenizer)
    tree = TokenTree.from_arrays(example)
    lines = [_with_brackets(tree.ids, tree.trained, tokenizer)]
    for branch in tree.branches[:_SHOWN_BRANCHES]:
        before = tokenizer.decode(tree.ids[: branch.at][-_SHOWN_BEFORE_A_BRANCH:].tolist())
        lines.append(f"\nAn earlier turn as the model met it, after the first {branch.at:,} tokens:")
        lines.append(f"...{before}{_with_brackets(branch.ids, branch.trained, tokenizer)}")
    if len(tree.branches) > _SHOWN_BRANCHES:
        lines.append(f"\n[... {len(tree.branches) - _SHOWN_BRANCHES:,} more such turns]")
    return "\n".join(lines)


def _with_brackets(ids: Ids, trained: Mask, tokenizer: Any) -> str:
    """Decode tokens, the first of which is not trained."""
    stretches = np.split(ids, np.flatnonzero(np.diff(trained)) + 1)
    shown = ""
    for number, stretch in enumerate(stretches[:_SHOWN_STRETCHES]):
        text = decode_ends(stretch.tolist(), tokenizer)
        shown += f"[[{text}]]" if number % 2 else text
    if len(stretches) > _SHOWN_STRETCHES:
        shown += f" [... {sum(map(len, stretches[_SHOWN_STRETCHES:])):,} more tokens]"
    return shown
