"""TRL's loop for `tools` and `environment_factory`: draw a turn, run its calls, append their results, and go on."""

import copy
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from longstraw.agents.calling import Caller
from longstraw.agents.environments import Environment, EnvironmentPool, RestoredEnvironment
from longstraw.agents.harness import Harness, for_the_record, row_arguments
from longstraw.agents.live import EpisodeContext, Finished, LiveEpisode
from longstraw.agents.tools import Tool, Toolbox, schemas_of
from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.live import LiveChat
from longstraw.data.conversation.messages import Messages
from longstraw.data.conversation.responses import PROMPT_END_CHARACTERS
from longstraw.data.episode import Episode
from longstraw.data.examples import Example
from longstraw.data.row import Row
from longstraw.data.tables.table import BadRow
from longstraw.data.tokens import Ids
from longstraw.data.trajectory import Trajectory
from longstraw.errors import UserError
from longstraw.rewards.scoring import Scorer

_MOST_CHARACTERS_PER_TOKEN = 256  # a longer result cannot fit, and is not tokenized to find that out


class ToolLoop(Harness):
    def __init__(self, tools: Sequence[Tool], factory: Any, config: LongStrawConfig, scorer: Scorer) -> None:
        self._tools = list(tools)
        self._config = config
        main_thread = scorer.main_thread if config.tools_in_main_thread else None
        self._new_caller = partial(Caller, scorer.loop, config.tool_timeout, main_thread)
        self._schemas: dict[str | None, list[dict[str, Any]]] = {None: schemas_of(tools)}
        self._pool = None
        self.subject = "The tool loop"
        if factory is not None:
            self._pool = EnvironmentPool(factory, self._new_caller)
            examples = self._pool.examples
            self._schemas = {name: schemas_of([*tools, *each.tools]) for name, each in examples.items()}
            self.subject = "The environment"
            self.reward_names = list(dict.fromkeys(each.reward_name for each in examples.values() if each.reward_name))
            self.reward_arguments = ("environments",)

    def describe(self) -> str:
        names = dict.fromkeys(schema["function"]["name"] for own in self._schemas.values() for schema in own)
        return f"{'an environment, with ' if self._pool else ''}the tools {', '.join(names) or '(none)'}"

    def require_template(self, chat: LiveChat) -> None:
        try:
            for schemas in filter(None, self._schemas.values()):
                chat.require_tools({"tools": schemas})
                result = {"role": "tool", "name": schemas[0]["function"]["name"], "content": "?"}
                chat.after_calls([result], {"tools": schemas})
        except BadRow as error:
            raise UserError(f"This model cannot be given tools: {error}.") from None

    def prepare(self, row: Row) -> Row:
        schemas = self._schemas[self._pool.name_for(row) if self._pool else None]
        prompt = row.prompt
        if row.lacks_prompt:
            prompt = [{"role": "user", "content": ""}]
        elif isinstance(prompt, str):
            raise BadRow(
                "its 'prompt' is a string, and tools need messages, such as [{'role': 'user', 'content': ...}]"
            )
        options = {name: value for name, value in row.template_options.items() if name != "tools"}
        if schemas and row.template_options.get("tools", schemas) != schemas:
            raise BadRow("its column 'tools' describes other tools than those that the run has. Leave it out")
        return replace(row, prompt=prompt, template_options={**options, "tools": schemas} if schemas else options)

    def run(self, episode: LiveEpisode) -> Finished:
        row = episode.example.row
        if self._pool is None:
            with closing(self._new_caller()) as caller:
                return Finished(self._take_turns(episode, episode.example, self._toolbox(None, caller, episode.record)))

        environment = self._pool.take(self._pool.name_for(row))
        try:
            observation = environment.reset(copy.deepcopy(row_arguments(row)))
            if row.lacks_prompt and not observation:
                raise ValueError("the row has no 'prompt', and reset returned no text. Give one, or a prompt_template")
            example = episode.example.with_row(_observed(row, observation)) if observation else episode.example
            toolbox = self._toolbox(environment, environment.caller, episode.record)
            trajectory = self._take_turns(episode, example, toolbox)
            episode.record.own_rewards = environment.own_rewards()
            episode.record.environment = {"observation": observation, "numbers": environment.numbers()}
        except BaseException:
            environment.caller.close()
            raise
        return Finished(trajectory, environment, {"prompts": example.row.prompt, "environments": environment.instance})

    def restored_columns(self, context: EpisodeContext, row: Row, episode: Episode) -> dict[str, Any]:
        if episode.environment is None:
            return {}
        observation, rebuild = episode.environment["observation"], cache(partial(self._rebuilt, context, row, episode))
        return {
            "prompts": (_observed(row, observation) if observation else row).prompt,
            "environments": RestoredEnvironment(episode.environment["numbers"], rebuild),
        }

    def release(self, finished: Finished) -> None:
        if self._pool and finished.environment:
            self._pool.give_back(finished.environment)
            finished.environment = None

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _toolbox(self, environment: Environment | None, caller: Caller, record: Episode) -> Toolbox:
        tools = [*self._tools, *(environment.tools if environment else ())]
        return Toolbox(tools, caller, record, self._config.tool_timeout, self._config.max_tool_response_length)

    def _take_turns(self, episode: LiveEpisode, example: Example, toolbox: Toolbox) -> Trajectory:
        config, chat, record = episode.context.config, episode.context.chat, episode.record
        assert config.max_context_length is not None and not isinstance(example.row.prompt, str)
        options, prompt_end = example.row.template_options, example.prompt_end
        for message in example.row.prompt:
            record.add_message(for_the_record(message))
        mask: list[int] = []
        completion = Trajectory(mask=mask, episode=record)
        while len(completion.ids) < config.max_completion_length:
            prompt = np.concatenate([example.prompt_ids, np.array(completion.ids, np.int32)])
            turn = episode.accept(episode.ask(prompt, config.max_completion_length - len(completion.ids)))
            completion.ids += turn.ids
            completion.logprobs += turn.logprobs
            completion.truncated = turn.truncated
            mask += [1] * len(turn.ids)
            message = chat.parser.turn(turn.ids, prompt_end, options.get("tools"), turn.truncated)
            record.add_message(message, is_trained=True)
            if "tool_calls" not in message or record.turns > self._most_calling_turns:
                break

            results = toolbox.run(message["tool_calls"])
            room = min(config.max_completion_length, config.max_context_length - len(example.prompt_ids) - 1)
            has_ended = turn.ids[-1] in episode.context.end_tokens
            text, ids = _results_within(room - len(completion.ids), results, chat, options, has_ended)
            if ids is None:  # as in TRL, the results are rolled back and the episode ends
                record.overflowed = True
                break
            for result in results:
                record.add_message(result)
            completion.ids += ids.tolist()
            completion.logprobs += [0.0] * len(ids)
            completion.truncated = True  # until another turn ends
            mask += [0] * len(ids)
            prompt_end = text[-PROMPT_END_CHARACTERS:]
        return completion

    @property
    def _most_calling_turns(self) -> float:
        limit = self._config.max_tool_calling_iterations
        return math.inf if limit is None else limit

    def _rebuilt(self, context: EpisodeContext, row: Row, episode: Episode) -> Any:
        """Return a new environment on which an episode's calls have been repeated, with the same results."""
        assert self._pool is not None and episode.environment is not None
        context.warn("A reward reads an environment from before the run was resumed, so its tool calls are repeated.")
        environment = self._pool.take(self._pool.name_for(row))
        observation = environment.reset(copy.deepcopy(row_arguments(row)))
        toolbox = self._toolbox(environment, environment.caller, Episode())
        results: Messages = []
        for turn, index in enumerate(episode.trained_messages):
            if turn < self._most_calling_turns:
                results += toolbox.run(episode.messages[index].get("tool_calls", ()))
        environment.own_rewards()
        environment.caller.close()
        first_turn = min(episode.trained_messages, default=len(episode.messages))
        recorded = [message for message in episode.messages[first_turn:] if message["role"] == "tool"]
        is_same_state = {"observation": observation, "numbers": environment.numbers()} == episode.environment
        if not is_same_state or results[: len(recorded)] != recorded:
            raise RuntimeError(
                "the environment of an episode from before the run was resumed is gone, and repeating its calls gave "
                "other results. Remove the run's folder journal to run those episodes again"
            )
        return environment.instance


def _observed(row: Row, observation: str) -> Row:
    """Return the row with what `reset` returned at the end of its last message."""
    assert not isinstance(row.prompt, str)
    *earlier, last = row.prompt
    return replace(row, prompt=[*earlier, {**last, "content": last["content"] + observation}])


def _results_within(
    room: int, results: Messages, chat: LiveChat, options: dict[str, Any], has_ended: bool
) -> tuple[str, Ids | None]:
    """Return the text that brings the results to the model, and its ids unless they are more than `room`."""
    if sum(len(result["content"]) for result in results) > _MOST_CHARACTERS_PER_TOKEN * room:
        return "", None
    text = chat.after_calls(results, options, has_ended)
    ids = chat.tokenize_rest(text)
    return text, ids if len(ids) <= room else None
