"""Parsing what the model drew into its reasoning, its content and its tool calls."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.messages import REASONING_FIELDS, Message, Messages
from longstraw.data.conversation.quoting import token_pattern
from longstraw.data.conversation.response_templates import ResponseTemplate, known_response_template
from longstraw.data.conversation.template import template_source

PROMPT_END_CHARACTERS = 200  # so much of a prompt's end is enough to tell how its response is opened

_OPEN_TAG = "<think>"
_CLOSE_TAG = "</think>"
_OPEN_THOUGHT = re.compile(r"(?:<think>|<\|channel>thought|\[THINK\])\s*$")


@dataclass(frozen=True)
class Response:
    """One response, in each form that a reward may be given."""

    ids: Sequence[int]
    text: str  # all of it, without special tokens
    tagged: str  # the same, but with thinking tags even if they are special tokens
    answer: str  # its content alone: no reasoning, and no tool calls
    parsed: Message
    message: Message  # what TRL would give a reward: `parsed` where TRL parses, and otherwise the whole `text`
    messages: Messages | None = None  # of an episode, from its first turn on

    @classmethod
    def of_text(cls, text: str, ids: Sequence[int]) -> Self:
        """Return a response that is nothing but its answer."""
        message = {"role": "assistant", "content": text}
        return cls(ids, text, text, text, message, message)

    def without_thinking(self) -> Self:
        """Return the response as if it had no reasoning. Its message keeps any tool calls that were parsed."""
        message = {**_without_reasoning(self.message), "content": self.answer}
        messages = self.messages and list(map(_without_reasoning, self.messages))
        return replace(self, text=self.answer, tagged=self.answer, message=message, messages=messages)

    @property
    def reasoning(self) -> str:
        return next((self.parsed[name] for name in REASONING_FIELDS if self.parsed.get(name)), "")


class ResponseParser:
    """Parses responses with the tokenizer's own response template, or else with the one known for its family."""

    def __init__(self, tokenizer: Any, config: LongStrawConfig) -> None:
        self.tokenizer = tokenizer
        self._gives_parsed_messages = config.parser_version > 1
        added = tokenizer.added_tokens_decoder
        self._own = getattr(tokenizer, "response_template", None)
        self._known = known_response_template(
            template_source(tokenizer, config), [token.content for token in added.values()]
        )
        special = {number: token.content for number, token in added.items() if token.special}
        self._special_ids = set(special)
        self._special_token = token_pattern(set(special.values()) - {_OPEN_TAG, _CLOSE_TAG})

    def parse(self, ids: Sequence[int], prompt_end: str = "", tools: Any = None) -> Response:
        """Parse one response. `prompt_end` is the end of its prompt's text, which may have opened a thinking block."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        tagged = self._special_token.sub("", self.tokenizer.decode(ids))
        parsed = self._by_own_or_known(ids, prompt_end, tools, with_calls=True)
        is_parsed_as_in_trl = parsed is not None and bool(self._own or tools)
        if parsed is None:
            parsed = _split_thought(_open_thought(prompt_end) + tagged)

        content = self._special_token.sub("", parsed["content"])
        answer = _split_thought(content)["content"]  # a template may not know the tags, or see only one of them
        message = {"role": "assistant", "content": text}
        if is_parsed_as_in_trl and self._gives_parsed_messages:
            message = parsed
        return Response(ids, text, tagged, answer, parsed, message)

    @property
    def parses_calls(self) -> bool:
        return "tool_calls" in (self._own or self._known or {}).get("fields", ())

    def turn(self, ids: Sequence[int], prompt_end: str, tools: Any, is_cut_off: bool = False) -> Message:
        """Return an episode's turn as a message. Without `tools`, or if one is malformed or open, calls are text."""
        parsed = self._by_own_or_known(ids, prompt_end, tools, with_calls=bool(tools))
        calls = _standard_calls(parsed.pop("tool_calls", None)) if parsed else []
        if calls is None or (calls and is_cut_off and self._closed_calls(ids) < len(calls)):
            calls = []
            parsed = self._by_own_or_known(ids, prompt_end, tools, with_calls=False)
        if parsed is None:
            parsed = _split_thought(_open_thought(prompt_end) + self._special_token.sub("", self.tokenizer.decode(ids)))
        message = {**parsed, "content": self._special_token.sub("", parsed["content"])}
        return {**message, "tool_calls": calls} if calls else message

    def _closed_calls(self, ids: Sequence[int]) -> float:
        """Count the marks that close a call. The parser itself takes the end of the text for one."""
        field = (self._own or self._known or {})["fields"]["tool_calls"]
        closings = field.get("close", ())
        pattern = field.get("close_pattern") or "|".join(
            map(re.escape, [closings] if isinstance(closings, str) else closings)
        )
        return len(re.findall(pattern, self.tokenizer.decode(ids))) if pattern else math.inf

    def _by_own_or_known(self, ids: Sequence[int], prompt_end: str, tools: Any, with_calls: bool) -> Message | None:
        prefix = _open_thought(prompt_end)
        if self._own:
            own_prefix = prompt_end if _has_anchor(self._own, prompt_end) else prefix
            return self._by_template(self._own, ids, own_prefix, tools, with_calls)
        if self._known:
            ends_in_stop_token = bool(ids) and ids[-1] in self._special_ids
            return self._by_template(self._known, ids[:-1] if ends_in_stop_token else ids, prefix, tools, with_calls)
        return None

    def _by_template(
        self, template: ResponseTemplate, ids: Sequence[int], prefix: str, tools: Any, with_calls: bool
    ) -> Message | None:
        """Return the parsed message. A malformed tool call counts as content, so that the reasoning stays apart."""
        fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
        without_calls = {**template, "fields": fields}
        for candidate in (template, without_calls) if with_calls else (without_calls,):
            try:
                parsed = self.tokenizer.parse_response(list(ids) or "", candidate, prefix=prefix, tools=tools)
            except (ValueError, TypeError, KeyError, RecursionError):
                continue
            content = parsed.get("content")
            content = content.removesuffix(self.tokenizer.eos_token or "") if isinstance(content, str) else ""
            return {"role": "assistant", **parsed, "content": content}
        return None


def _open_thought(prompt_end: str) -> str:
    opening = _OPEN_THOUGHT.search(prompt_end)
    return opening[0] if opening else ""


def _without_reasoning(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS}


def _standard_calls(parsed: Any) -> list[dict[str, Any]] | None:
    """Return parsed calls in their standard form, or None if any lacks a name or a mapping of arguments."""
    calls = []
    for call in parsed if isinstance(parsed, list) else filter(None, [parsed]):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return None
        arguments = {} if function.get("arguments") is None else function["arguments"]
        if not isinstance(arguments, dict):
            return None
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _has_anchor(template: ResponseTemplate, text: str) -> bool:
    """Return whether the text holds the start of a response. Otherwise the parser would take all of it for one."""
    if "start_anchor_pattern" in template:
        return bool(re.search(template["start_anchor_pattern"], text, re.DOTALL))
    anchors = template.get("start_anchor", [])
    return any(anchor in text for anchor in ([anchors] if isinstance(anchors, str) else anchors))


def _split_thought(text: str) -> Message:
    """Take what follows the last thinking block as the content. A block that is never closed is reasoning too."""
    if _OPEN_TAG not in text and _CLOSE_TAG not in text:
        return {"role": "assistant", "content": text}
    closed, _, rest = text.rpartition(_CLOSE_TAG)
    content, _, unclosed = rest.partition(_OPEN_TAG)
    reasoning = (closed.replace(_OPEN_TAG, "") + unclosed).strip()
    return {"role": "assistant", "reasoning_content": reasoning, "content": content.strip()}
