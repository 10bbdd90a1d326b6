"""One episode at the endpoint: its requests as token ids, its responses as messages, and the record of both."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from longstraw.agents.endpoint.protocol import (
    BODY_BYTES_PER_TOKEN,
    BaseRequest,
    ChatRequest,
    Choice,
    CompletionRequest,
    Refusal,
    Reply,
)
from longstraw.agents.endpoint.texts import ChatPrompt, before_stop, continuation, token_texts
from longstraw.agents.harness import for_the_record
from longstraw.agents.live import ContextOutgrown, EpisodeEnded, LiveEpisode, Request
from longstraw.data.conversation.live import DrawnTurns
from longstraw.data.conversation.messages import Message, text_or_messages
from longstraw.data.tables.table import BadRow
from longstraw.data.tokens import Ids, has_bos

MODEL_NAME = "policy"
_LEAST_BODY_BYTES = 2**20
# A request cannot change the distribution that is trained. These are the values that change nothing.
_SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p")
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "min_tokens": 0,
    "stop_token_ids": [],
    "include_stop_str_in_output": False,
    "ignore_eos": False,
}


@dataclass(frozen=True)
class Pending:
    """A request whose calls are under way."""

    calls: list[Request]
    reply: Callable[[], Reply]  # call it once they all have their responses


class Session:
    """Any thread may use it. A faulty request raises `Refusal`."""

    def __init__(self, episode: LiveEpisode) -> None:
        self._episode = episode
        self._config = episode.context.config
        self._chat = episode.context.chat
        self._drawn = DrawnTurns(self._chat)
        self._lock = threading.Lock()
        self._message_indices: dict[tuple[int, bytes], int] = {}  # in the record, by the parent's and by a digest
        self._last_text = ("", -1)  # a completion's prompt and text, and its message's index
        self.was_last_outgrown = False

    @property
    def max_model_len(self) -> int:
        return self._config.max_context_length or 0

    @property
    def most_body_bytes(self) -> int:
        return _LEAST_BODY_BYTES + BODY_BYTES_PER_TOKEN * self.max_model_len

    def note_outgrown(self) -> None:
        self._episode.record.overflowed = self.was_last_outgrown = True

    def begin(self, request: BaseRequest) -> Pending:
        request.require_supported()
        self._warn_of_sampling(request)
        try:
            if isinstance(request, ChatRequest):
                return self._begin_chat(request)
            assert isinstance(request, CompletionRequest)
            return self._begin_completion(request)
        except BadRow as error:
            raise Refusal(400, f"The request cannot be served: {error}.") from None
        except ContextOutgrown as error:
            self.note_outgrown()
            raise Refusal(400, str(error), "context_length_exceeded") from None
        except EpisodeEnded:
            raise _ended() from None

    def close(self) -> None:
        """End the episode, after which its record no longer changes."""
        with self._lock:
            self._episode.close()

    def _begin_chat(self, request: ChatRequest) -> Pending:
        prompt = ChatPrompt.of(self._chat, request)
        with self._lock:
            ids = self._drawn.tokenize(prompt.text, add_special_tokens=False)
        max_tokens = request.max_completion_tokens or request.max_tokens
        return self._ask(
            request, ids, max_tokens, partial(self._read_turn, request, prompt), lambda: prompt.messages, -1
        )

    def _begin_completion(self, request: CompletionRequest) -> Pending:
        (prompt,) = request.prompts
        tokenizer = self._chat.tokenizer
        with self._lock:
            if isinstance(prompt, str):
                ids = self._drawn.tokenize(prompt, request.add_special_tokens and not has_bos(tokenizer, prompt))
            else:
                ids = np.array(prompt, np.int32)
            earlier, parent = self._last_text
        text = prompt if isinstance(prompt, str) else None
        if text is None or not text.startswith(earlier):  # it does not go on from the last completion
            earlier, parent = "", -1

        def new_messages() -> list[Message]:
            whole = tokenizer.decode(prompt, skip_special_tokens=True) if text is None else text
            return [{"role": "user", "content": whole.removeprefix(earlier)}]

        return self._ask(
            request, ids, request.max_tokens, partial(self._read_text, request, text), new_messages, parent
        )

    def _ask(
        self,
        request: BaseRequest,
        ids: Ids,
        max_tokens: int | None,
        read: Callable[[Request, int], Message],
        messages: Callable[[], Sequence[Message]],
        parent: int,
    ) -> Pending:
        """Begin the request's calls. `read` makes a call's message, given the index that it will have in the record."""
        limit = max_tokens or self._config.max_completion_length
        if limit > self._config.turn_tokens and max_tokens:
            self._episode.context.warn(
                f"An agent asks for more tokens than the run allows a turn, and gets {self._config.turn_tokens:,}. "
                "Raise max_completion_length."
            )
        calls = [self._episode.ask(ids, limit, request.stop_strings) for _ in range(request.n or 1)]
        self.was_last_outgrown = False

        def reply() -> Reply:
            choices = []
            with self._lock:
                if self._episode.is_closed:
                    raise EpisodeEnded
                record, last = self._episode.record, self._record_prompt(messages(), parent)
                for call in calls:
                    response, message = self._episode.accept(call), read(call, len(record.messages))
                    self._message_indices[last, _digest(message)] = record.add_message(message, last, is_trained=True)
                    record.tool_calls += len(message.get("tool_calls", ()))
                    choices.append(Choice(response, message, token_texts(self._chat.tokenizer, request, response)))
            return Reply(request, MODEL_NAME, [ids], choices)

        def reply_or_refuse() -> Reply:
            try:
                return reply()
            except EpisodeEnded:
                raise _ended() from None

        return Pending(calls, reply_or_refuse)

    def _read_turn(self, request: ChatRequest, prompt: ChatPrompt, call: Request, _index: int) -> Message:
        response = call.response.result()
        message = prompt.parse(self._chat, response, call.key)
        content = before_stop(message["content"], request.stop_strings)
        if content != message["content"]:
            return {**message, "content": content}
        with suppress(BadRow):  # its text is then tokenized like any other
            as_sent_back = text_or_messages([message], "messages", set())
            assert not isinstance(as_sent_back, str)
            written = self._chat.as_written(as_sent_back[0], prompt.options)
            has_ended = response.ids[-1] in self._episode.context.end_tokens
            ending = [] if has_ended else self._chat.end_token_of(written)
            self._drawn.add(prompt.text, written, response.ids + ending, may_move=True)
        return message

    def _read_text(self, request: CompletionRequest, prompt: str | None, call: Request, index: int) -> Message:
        ids = call.response.result().ids
        if ids[-1] in self._episode.context.end_tokens:
            ids = ids[:-1]
        whole = continuation(self._chat.tokenizer, call.prompt, ids)
        text = before_stop(whole, request.stop_strings)
        if prompt is not None:
            self._last_text = (prompt + text, index)
            if text == whole:
                self._drawn.add(prompt, text, ids, may_move=False)
        return {"role": "assistant", "content": text}

    def _record_prompt(self, messages: Sequence[Message], parent: int) -> int:
        """Add the messages that no earlier call had in the same place, and return the last one's index."""
        for message in messages:
            place = (parent, _digest(message))
            if place not in self._message_indices:
                self._message_indices[place] = self._episode.record.add_message(for_the_record(message), parent)
            parent = self._message_indices[place]
        return parent

    def _warn_of_sampling(self, request: BaseRequest) -> None:
        usual = {**_NEUTRAL, **{name: getattr(self._config, name) for name in _SAMPLING_SETTINGS}, "seed": None}
        for name, value in (request.model_extra or {}).items():
            if name in usual and value not in (None, usual[name]):
                self._episode.context.warn(
                    f"An agent's request sets {name}, which is ignored. All tokens are drawn as the run's settings "
                    "say, or the gradient would be wrong."
                )


def _ended() -> Refusal:
    return Refusal(401, "This key's episode has ended.", "invalid_api_key")


def _digest(message: Message) -> bytes:
    calls = json.dumps([call["function"] for call in message.get("tool_calls", ())], sort_keys=True)
    return xxhash.xxh128_digest(f"{message['role']} {calls} {message['content'].strip()}".encode(errors="replace"))
