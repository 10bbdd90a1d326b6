"""TRL's `rollout_func`, which returns the ids of a whole step's completions."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from longstraw.agents.harness import Harness, for_the_record
from longstraw.agents.live import EpisodeContext, Finished
from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.messages import as_messages
from longstraw.data.episode import Episode
from longstraw.data.examples import Example
from longstraw.data.tokens import Ids
from longstraw.data.trajectory import Trajectory
from longstraw.errors import UserError, brief
from longstraw.records.output import as_json
from longstraw.rewards.conventions import TrainerState
from longstraw.rewards.user_code import describe_exception

_ID_KEYS = ("prompt_ids", "completion_ids")
_REQUIRED = (*_ID_KEYS, "logprobs")
_MASK = "env_mask"


@dataclass(frozen=True)
class RolloutTrainer:
    """What a rollout function gets as `trainer`, under TRL's names. It also has every setting as an attribute."""

    model: Any  # None if the weights are sharded
    processing_class: Any
    args: LongStrawConfig
    state: TrainerState
    num_generations: int

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def accelerator(self) -> SimpleNamespace:
        device = getattr(self.model, "device", None)
        return SimpleNamespace(device=device, is_main_process=True, num_processes=1, process_index=0)

    def __getattr__(self, name: str) -> Any:
        if name not in LongStrawConfig.model_fields:
            raise AttributeError(f"The trainer that a rollout_func gets has no {name}.")
        return getattr(self.args, name)


class RolloutFunction(Harness):
    reward_arguments = None

    def __init__(self, function: Callable[..., Any], name: str, state: TrainerState) -> None:
        self._function = function
        self._name = name
        self._state = state
        self.subject = f"The rollout_func {name}"

    def describe(self) -> str:
        return f"from the rollout_func {self._name}"

    def run_all(
        self, context: EpisodeContext, examples: Mapping[int, Example], count: int, model: Any
    ) -> dict[tuple[int, int], Finished]:
        """Call the function once. As in TRL, it gets each prompt `count` times, and returns one completion for each."""
        places = [(number, index) for number in sorted(examples) for index in range(count)]
        prompts = [copy.deepcopy(examples[number].row.prompt) for number, _ in places]
        trainer = RolloutTrainer(model, context.chat.tokenizer, context.config, copy.copy(self._state), count)
        try:
            output = self._function(prompts, trainer)
        except (Exception, SystemExit) as error:
            raise UserError(f"{self.subject} failed: {describe_exception(error)}") from error
        if not isinstance(output, Mapping) or not all(key in output for key in _REQUIRED):
            raise UserError(
                f"{self.subject} returned {brief(output)}. It must return a dict of {', '.join(_REQUIRED)}."
            )

        columns = {str(key): self._column(key, values, len(places)) for key, values in output.items()}
        finished = {}
        for position, (number, index) in enumerate(places):
            values = {key: column[position] for key, column in columns.items()}
            try:
                finished[number, index] = _episode(context, examples[number], values)
            except (ValueError, TypeError, OverflowError) as error:
                source = examples[number].row.source
                raise UserError(f"{self.subject} returned a faulty completion for {source}: {error}.") from None
        return finished

    def _column(self, key: str, values: Any, count: int) -> list[Any]:
        """Return one value for each completion. As in TRL, an extra key's value that is no list is every one's."""
        values = _as_list(values)
        if not isinstance(values, list) and key not in _ID_KEYS:
            return [values] * count
        if not isinstance(values, list) or len(values) != count:
            raise UserError(
                f"{self.subject} returned {brief(values)} as '{key}'. It must have one entry for each of the {count} "
                "prompts that it was given, which are already repeated for each generation."
            )
        return values


def _episode(context: EpisodeContext, example: Example, values: dict[str, Any]) -> Finished:
    prompt, ids = (_token_ids(key, values.pop(key), context.vocabulary) for key in _ID_KEYS)
    logprobs, mask = _as_list(values.pop("logprobs")), _as_list(values.pop(_MASK, None))
    limit = context.config.max_context_length or 0
    if not len(prompt):
        raise ValueError("its prompt_ids are empty")
    if len(prompt) + len(ids) > limit:
        raise ValueError(f"it has {len(prompt) + len(ids):,} tokens in all, and max_context_length is {limit:,}")
    if mask is not None and (len(mask) != len(ids) or not all(entry in (0, 1) for entry in mask)):
        raise ValueError(f"its {_MASK} must have a 0 or a 1 for each of its {len(ids):,} completion_ids")
    mask = [1] * len(ids) if mask is None else [int(entry) for entry in mask]
    if logprobs and len(logprobs) != len(ids):
        raise ValueError(f"it has {len(logprobs):,} logprobs for {len(ids):,} completion_ids")
    logprobs = [float(logprob) if drawn else 0.0 for logprob, drawn in zip(logprobs or (), mask, strict=False)]
    if not all(map(math.isfinite, logprobs)):
        raise ValueError("its logprobs are not all finite")

    record = Episode(columns=as_json({key: _as_list(value) for key, value in values.items()}))
    record.branches.add(prompt, ids.tolist(), mask)
    for message in as_messages(example.row.prompt, "user"):
        record.add_message(for_the_record(message))
    starts = [position for position in range(len(ids)) if not position or mask[position] != mask[position - 1]]
    for start, stop in zip(starts, [*starts[1:], None], strict=False):
        text = context.chat.tokenizer.decode(ids[start:stop].tolist(), skip_special_tokens=True)
        record.add_message(
            {"role": "assistant" if mask[start] else "tool", "content": text}, is_trained=bool(mask[start])
        )
    record.turns = len(record.trained_messages)
    truncated = not len(ids) or ids[-1] not in context.end_tokens
    return Finished(Trajectory(ids.tolist(), logprobs, truncated, mask, episode=record), columns=values)


def _token_ids(key: str, values: Any, vocabulary: int) -> Ids:
    ids = np.array(_as_list(values))
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary)):
        raise ValueError(f"its {key} must be a list of token ids under {vocabulary:,}, not {brief(values)}")
    return ids.astype(np.int32)


def _as_list(value: Any) -> Any:
    """Return a tensor, an array or a tuple as a list, and any other value as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value
