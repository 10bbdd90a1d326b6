"""A request's messages as the text of a prompt, and a response's tokens as what a client reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import xxhash

from longstraw.agents.endpoint.protocol import BaseRequest, ChatRequest
from longstraw.data.conversation.columns import Conversation, read_options
from longstraw.data.conversation.live import LiveChat
from longstraw.data.conversation.messages import Message, Messages, text_or_messages
from longstraw.data.conversation.responses import PROMPT_END_CHARACTERS
from longstraw.data.tokens import Ids
from longstraw.data.trajectory import Trajectory


@dataclass(frozen=True)
class ChatPrompt:
    messages: Messages
    options: dict[str, Any]  # for the chat template
    text: str
    tools: Any  # whose calls are parsed

    @classmethod
    def of(cls, chat: LiveChat, request: ChatRequest) -> Self:
        """Render a request, or raise `BadRow`."""
        messages = text_or_messages(request.messages, "messages", set())
        assert not isinstance(messages, str)
        options = read_options({"tools": request.tools, "chat_template_kwargs": request.chat_template_kwargs}, False)
        if "tools" in options:
            chat.require_tools(options)
        tools = None if request.tool_choice == "none" else options.get("tools")
        return cls(messages, options, chat.prompt(Conversation(messages, options)), tools)

    def parse(self, chat: LiveChat, response: Trajectory, key: int) -> Message:
        """Return a response as a message. `key` is that of its noise."""
        message = chat.parser.turn(response.ids, self.text[-PROMPT_END_CHARACTERS:], self.tools, response.truncated)
        for number, tool_call in enumerate(message.get("tool_calls", ())):
            # Some templates write the id, so it must repeat when the run does. Mistral's has nine characters.
            tool_call["id"] = xxhash.xxh64_hexdigest(f"{key} {number}".encode())[:9]
        return message


def continuation(tokenizer: Any, prompt: Ids, ids: list[int], skips_special_tokens: bool = True) -> str:
    """Return the text that `ids` add to a prompt. Decoded alone, it might lose its leading space."""
    decode, before = partial(tokenizer.decode, skip_special_tokens=skips_special_tokens), prompt[-4:].tolist()
    joined, start = decode(before + ids), decode(before)
    return joined[len(start) :] if joined.startswith(start) else decode(ids)


def before_stop(text: str, stop_strings: Sequence[str]) -> str:
    return min((text.partition(stop)[0] for stop in stop_strings), key=len, default=text)


def token_texts(tokenizer: Any, request: BaseRequest, response: Trajectory) -> list[str]:
    """Return a name for each token, or none unless log-probabilities were asked for."""
    if request.logprobs is None or request.logprobs is False:
        return []
    if request.return_tokens_as_token_ids:
        return [f"token_id:{token}" for token in response.ids]
    return [tokenizer.decode([token]) for token in response.ids]
