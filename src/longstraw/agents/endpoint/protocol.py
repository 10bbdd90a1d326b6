"""The requests that the endpoint takes and the replies that it gives, in OpenAI's forms with vLLM's additions."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from longstraw.data.conversation.messages import REASONING_FIELDS, Message
from longstraw.data.tokens import Ids
from longstraw.data.trajectory import Trajectory

MOST_CHOICES = 128
BODY_BYTES_PER_TOKEN = 32  # that a request may have for each token of the context
Json = dict[str, Any]
_StopString = Annotated[str, Field(max_length=1000)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]


class Refusal(Exception):
    """A request is refused, with this HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code}}


class BaseRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: _StopString | Annotated[list[_StopString], Field(max_length=64)] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    logprobs: bool | int | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    def require_supported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value and (name.startswith("guided_") or name in ("structured_outputs", "functions")):
                raise Refusal(400, f"{name} is not supported.")


class ChatRequest(BaseRequest):
    messages: Annotated[list[Json], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none"] | None = None  # any other would need constrained decoding
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: Literal[True] | None = None
    continue_final_message: Literal[False] | None = None


class CompletionRequest(BaseRequest):
    prompt: str | list[TokenId] | Annotated[list[str] | list[list[TokenId]], Field(min_length=1, max_length=1)]
    add_special_tokens: bool = True
    echo: Literal[False] | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]


@dataclass(frozen=True)
class Choice:
    response: Trajectory
    message: Message  # for a completion, its text is the content
    tokens: list[str]  # the text of each, if log-probabilities were asked for

    @property
    def finish_reason(self) -> str:
        if self.response.truncated:
            return "length"
        return "tool_calls" if "tool_calls" in self.message else "stop"


@dataclass(frozen=True)
class Reply:
    request: BaseRequest
    model: str
    prompts: list[Ids]
    choices: list[Choice]  # equally many for each prompt, in their order

    def whole(self) -> Json:
        choices = [self._choice(index, choice, "message") for index, choice in enumerate(self.choices)]
        return {**self._head("chat.completion"), **self._prompt_ids(), "choices": choices, "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        """Yield the events of a stream: for each choice, all that was drawn and then why it ended."""
        head = self._head("chat.completion.chunk")
        for index, choice in enumerate(self.choices):
            drawn = {**self._choice(index, choice, "delta"), "finish_reason": None}
            yield {**head, **(self._prompt_ids() if index == 0 else {}), "choices": [drawn]}
            nothing: Json = {"delta": {}} if self._is_chat else {"text": ""}
            yield {**head, "choices": [{"index": index, **nothing, "finish_reason": choice.finish_reason}]}
        if (self.request.stream_options or {}).get("include_usage"):
            yield {**head, "choices": [], "usage": self._usage()}

    @property
    def _is_chat(self) -> bool:
        return isinstance(self.request, ChatRequest)

    def _head(self, chat_kind: str) -> Json:
        kind = chat_kind if self._is_chat else "text_completion"
        return {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": self.model}

    def _prompt_ids(self, choice_index: int = 0) -> Json:
        prompt = self.prompts[choice_index * len(self.prompts) // len(self.choices)]
        return {"prompt_token_ids": prompt.tolist()} if self.request.return_token_ids else {}

    def _usage(self) -> Json:
        prompt, drawn = sum(map(len, self.prompts)), sum(len(choice.response.ids) for choice in self.choices)
        return {"prompt_tokens": prompt, "completion_tokens": drawn, "total_tokens": prompt + drawn}

    def _choice(self, index: int, choice: Choice, message_key: str) -> Json:
        fields: Json = {"index": index, "logprobs": self._logprobs(choice), "finish_reason": choice.finish_reason}
        if self.request.return_token_ids:
            fields["token_ids"] = choice.response.ids
        if not self._is_chat:
            return {**fields, **self._prompt_ids(index), "text": choice.message["content"]}
        return {**fields, message_key: _wire_message(choice.message, numbers_calls=message_key == "delta")}

    def _logprobs(self, choice: Choice) -> Json | None:
        if not choice.tokens:
            return None
        pairs = zip(choice.tokens, choice.response.logprobs, strict=True)
        if not self._is_chat:
            drawn = [{token: value} for token, value in pairs]
            return {"tokens": choice.tokens, "token_logprobs": choice.response.logprobs, "top_logprobs": drawn}
        return {"content": [{"token": token, "logprob": value, "top_logprobs": []} for token, value in pairs]}


def _wire_message(message: Message, numbers_calls: bool) -> Json:
    wire = {"role": "assistant", "content": message["content"]}
    if reasoning := next((message[name] for name in REASONING_FIELDS if message.get(name)), None):
        wire |= {"reasoning_content": reasoning, "reasoning": reasoning}
    for index, call in enumerate(message.get("tool_calls", ())):
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        wire.setdefault("tool_calls", []).append({**call, "function": function})
        wire["content"] = message["content"] or None
        if numbers_calls:
            wire["tool_calls"][-1]["index"] = index
    return wire
