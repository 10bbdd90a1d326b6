"""One chat template: rendering messages with it, and what it does with a turn, as found by rendering samples."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.dialect import (
    ANSWER,
    ARGUMENT,
    FUNCTION,
    QUESTION,
    SAMPLE_ANSWER,
    SAMPLE_CALL,
    SAMPLE_QUESTION,
    SAMPLE_RESULT,
    Dialect,
    find_dialect,
)
from longstraw.data.conversation.messages import Messages
from longstraw.data.conversation.quoting import control_tokens, token_pattern
from longstraw.data.tables.table import BadRow

Options = Mapping[str, Any]  # arguments of the template, such as `tools`

_CALL_OF_THE_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{1,60}\]|.", re.DOTALL)


@dataclass(frozen=True)
class ThoughtTags:
    """What a family puts around its thinking."""

    opening: str
    closing: str
    # Gemma's larger models have an empty thought in their prompts by default, and its smaller ones have none. Unless
    # the user turns thinking off, the same data trains the same text in both.
    overrides_empty_thought: bool = False


_THOUGHT_TAGS = (
    ThoughtTags("<think>", "</think>"),
    ThoughtTags("<|channel>thought", "<channel|>", overrides_empty_thought=True),
    ThoughtTags("[THINK]", "[/THINK]"),
)


@dataclass(frozen=True)
class TurnEnding:
    """How the text that a template writes for a last turn differs, at its end, from what the model draws."""

    surplus: str = ""  # what the template writes after the token that stops the model
    # Where a turn ends only with the marker of the next, as GLM's does, that marker is what stops the model.
    after_answer: str = ""
    after_call: str = ""
    has_stop_token: bool = True


def has_template(tokenizer: Any, config: LongStrawConfig) -> bool:
    """Return whether the tokenizer or `chat_template_kwargs` supplies a chat template."""
    return bool(tokenizer.chat_template or (config.chat_template_kwargs or {}).get("chat_template"))


def template_source(tokenizer: Any, config: LongStrawConfig, tools: Any = None) -> str:
    """Return the template's text, or "" if there is none. A tokenizer may have another template for tools."""
    if not has_template(tokenizer, config):
        return ""
    try:
        return tokenizer.get_chat_template((config.chat_template_kwargs or {}).get("chat_template"), tools)
    except ValueError as error:
        raise BadRow(f"the chat template cannot be chosen: {str(error).rstrip('.')}") from None


def with_template_date(config: LongStrawConfig, tokenizer: Any) -> LongStrawConfig:
    """Set `chat_template_date` to today if the template reads the clock, so that the run's tokens never change."""
    sources = f"{tokenizer.chat_template} {config.chat_template_kwargs}"
    if config.chat_template_date or "strftime_now" not in sources:
        return config
    return config.updated({"chat_template_date": date.today().isoformat()})


def shared_start(a: str, b: str) -> str:
    """Return what two short texts both begin with. It never ends inside a tag: `<think>` and `</think>` share none."""
    length = 0
    for ours, theirs in zip(_TAG_OR_CHARACTER.finditer(a), _TAG_OR_CHARACTER.finditer(b), strict=False):
        if ours[0] != theirs[0]:
            break
        length = ours.end()
    return a[:length]


class ChatTemplate:
    """The template with the text `source`, and the run's `chat_template_kwargs` and date."""

    def __init__(self, tokenizer: Any, source: str, config: LongStrawConfig) -> None:
        self.source = source
        self.options = {**(config.chat_template_kwargs or {}), "chat_template": source}
        if config.chat_template_date:
            day = date.fromisoformat(config.chat_template_date)
            self.options["chat_template"] = _CALL_OF_THE_CLOCK.sub(
                lambda call: json.dumps(day.strftime(call[2])), source
            )
        self.control_tokens = control_tokens(tokenizer, source)
        self._tokenizer = tokenizer
        self._any_control_token = token_pattern(self.control_tokens)

    def apply(self, messages: Messages, options: Options, add_generation_prompt: bool) -> str:
        """Return the text of messages that are in the template's dialect. Raise `BadRow` if it refuses them."""
        arguments = {**self.options, **options, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, **arguments)
        except (TemplateError, TypeError, ValueError, AttributeError) as error:
            raise BadRow(f"the chat template refuses these messages: {str(error).rstrip('.')}") from None

    def render(self, messages: Messages, options: Options, add_generation_prompt: bool = False) -> str:
        """Return the text of messages in their standard form."""
        return self.apply(self.dialect.translate(messages), options, add_generation_prompt)

    def try_render(
        self, messages: Messages, options: Options | None = None, add_generation_prompt: bool = False
    ) -> str:
        """Return the text of a sample, or "" if the template refuses it."""
        return self._try_apply(self.dialect.translate(messages), options, add_generation_prompt)

    @cached_property
    def dialect(self) -> Dialect:
        return find_dialect(self.source, self._try_apply)

    @cached_property
    def writes_calls(self) -> bool:
        return FUNCTION in self.try_render([SAMPLE_QUESTION, SAMPLE_CALL])

    @cached_property
    def moves_text_past_result(self) -> bool:
        """Whether the text beside a call is written only after the call's result, as Gemma 4's template does."""
        text = self.try_render([SAMPLE_QUESTION, {**SAMPLE_CALL, "content": ANSWER}, SAMPLE_RESULT])
        return text.count(QUESTION) > 1 and ANSWER in text.rpartition(QUESTION)[2]

    @cached_property
    def writes_reasoning_without_think_tags(self) -> bool:
        """Whether the family has a form of its own for reasoning, such as gpt-oss's analysis channel."""
        sample = [SAMPLE_QUESTION, {**SAMPLE_ANSWER, "reasoning_content": ARGUMENT}]
        return "</think>" not in self.source and ARGUMENT in self.try_render(sample)

    @cached_property
    def thought_tags(self) -> ThoughtTags | None:
        for tags in _THOUGHT_TAGS:
            if tags.opening in self.source or tags.closing in self.source:
                return tags
        return None

    @cached_property
    def frame_tokens(self) -> set[str]:
        """The control tokens that open and close turns and tools' results. The others are the assistant's to write."""
        plain = [SAMPLE_QUESTION, SAMPLE_ANSWER, SAMPLE_QUESTION]
        system = {"role": "system", "content": QUESTION}
        text = self.try_render(plain) + self.try_render([system, *plain]) + self.try_render(plain[:2])
        tokens = set(self._any_control_token.findall(text)) | self._tokens_after_a_call()
        tokens.update(filter(None, (self._tokenizer.bos_token, self._tokenizer.eos_token, self._tokenizer.pad_token)))
        tags = self.thought_tags
        return {token for token in tokens if not (tags and token in tags.opening + tags.closing)}

    @cached_property
    def ending(self) -> TurnEnding:
        """Find the token that stops a turn, by comparing what follows a last turn with what follows an earlier one."""
        _, _, at_end = self.try_render([SAMPLE_QUESTION, SAMPLE_ANSWER]).rpartition(ANSWER)
        before_question = self._between([SAMPLE_QUESTION, SAMPLE_ANSWER, SAMPLE_QUESTION], ANSWER)
        shared = shared_start(at_end, before_question)
        if at_end == self._between([SAMPLE_QUESTION, SAMPLE_ANSWER], QUESTION, ANSWER):  # it always opens another turn
            shared = self._through_first_token(shared)

        for text in (shared, at_end):
            tokens = list(self._any_control_token.finditer(text))
            if tokens:
                stop = next((token for token in tokens if token[0] == self._tokenizer.eos_token), tokens[-1])
                return TurnEnding(surplus=at_end[stop.end() :])
        next_marker = self._through_first_token(before_question[len(at_end) :])
        if next_marker.strip() not in self.control_tokens:
            return TurnEnding(has_stop_token=False)
        called = self.try_render([SAMPLE_QUESTION, SAMPLE_CALL])
        before_result = self.try_render([SAMPLE_QUESTION, SAMPLE_CALL, SAMPLE_RESULT]).removeprefix(called)
        after_call = self._through_first_token(before_result)
        if after_call.strip() not in self.control_tokens:
            after_call = next_marker
        return TurnEnding(after_answer=next_marker, after_call=after_call)

    def _tokens_after_a_call(self) -> set[str]:
        """Return the token that stops a tool call, and those that only its result brings."""
        called = self.try_render([SAMPLE_QUESTION, SAMPLE_CALL]).removesuffix(self.ending.surplus)
        in_call = self._any_control_token.findall(called + self.ending.after_call)
        answered = self.try_render([SAMPLE_QUESTION, SAMPLE_CALL, SAMPLE_RESULT, SAMPLE_ANSWER])
        tokens = set(self._any_control_token.findall(answered)) - set(in_call)
        if self.ending.has_stop_token:
            tokens.update(in_call[-1:])
        return tokens

    def _between(self, messages: Messages, start: str, stop: str = QUESTION) -> str:
        """Return what the template writes from the text `start` of one sample message to `stop` of the next."""
        return self.try_render(messages).partition(start)[2].partition(stop)[0]

    def _through_first_token(self, text: str) -> str:
        token = self._any_control_token.search(text)
        return text[: token.end()] if token else text

    def _try_apply(
        self, messages: Messages, options: Options | None = None, add_generation_prompt: bool = False
    ) -> str:
        try:
            return self.apply(messages, options or {}, add_generation_prompt)
        except BadRow:
            return ""
