"""A made-up response to a conversation, for `longstraw check`: the text that is trained, and how it is parsed."""

from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.encoder import ConversationEncoder
from longstraw.data.conversation.messages import Message
from longstraw.data.conversation.responses import PROMPT_END_CHARACTERS, ResponseParser
from longstraw.data.tables.table import BadRow
from longstraw.data.tokens import tokenize

_VALUE_OF_TYPE = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


def sample_response(conversation: Conversation, tokenizer: Any, config: LongStrawConfig) -> dict[str, Any] | None:
    """Write a response as the chat template would, and parse it again. It calls the first tool, if there is one.

    Returns None if the template refuses it.
    """
    encoder = ConversationEncoder(tokenizer, config)
    tools: Any = conversation.options.get("tools") or (config.chat_template_kwargs or {}).get("tools")
    message: Message = {"role": "assistant", "content": "An answer.", "reasoning_content": "Some reasoning."}
    if tools and isinstance(tools, list) and encoder.writes_calls(conversation):
        message |= {"content": "", "tool_calls": [_sample_call(tools[0])]}
    earlier = list(conversation.messages)
    while len(earlier) > 1 and earlier[-1]["role"] == "assistant":
        earlier.pop()
    try:
        turn = encoder.turn(Conversation(earlier, conversation.options), message)
    except BadRow:
        return None
    ids = tokenize(tokenizer, turn.drawn, add_special_tokens=False).tolist()
    response = ResponseParser(tokenizer, config).parse(ids, turn.prompt[-PROMPT_END_CHARACTERS:], tools)
    return {
        "text": turn.drawn,
        "reasoning": response.reasoning,
        "content": response.answer,
        "tool_calls": response.parsed.get("tool_calls", []),
    }


def _sample_call(tool: Any) -> dict[str, Any]:
    function = _mapping(_mapping(tool).get("function") or tool)
    arguments = {}
    for name, schema in _mapping(_mapping(function.get("parameters")).get("properties")).items():
        arguments[name] = _VALUE_OF_TYPE.get(str(_mapping(schema).get("type")), "text")
    return {"type": "function", "function": {"name": str(function.get("name")), "arguments": arguments}}


def _mapping(value: Any) -> dict[str, Any]:
    """Return a part of a tool's schema, or nothing if it is not a mapping."""
    return value if isinstance(value, dict) else {}
