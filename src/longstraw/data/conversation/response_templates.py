"""Response templates for the main model families, in transformers' format, for tokenizers that bring none.

A family is one row of `_FAMILIES`. Thinking between `<think>` tags needs no row: `responses.py` reads it everywhere.
"""

from typing import Any

ResponseTemplate = dict[str, Any]

_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_JSON_OR_TEXT = {"name": "json", "args": {"allow_non_json": True}}
_THINK = {"open": "<think>", "close_pattern": r"</think>\s*"}


def _template(reasoning: dict[str, Any], calls: dict[str, Any], content: dict[str, Any]) -> ResponseTemplate:
    return {
        "start_anchor_pattern": r"\A",  # `responses.py` passes only the part of the prompt that opens the response
        "defaults": {"role": "assistant"},
        "fields": {"reasoning_content": reasoning, "tool_calls": {"repeats": True, **calls}, "content": content},
    }


def _tagged_arguments(opening: str, closing: str, argument: str) -> ResponseTemplate:
    calls = {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument, "value_parser": _JSON_OR_TEXT},
        "transform": _NAMED_CALL,
    }
    return _template(_THINK, calls, {})


def _json_arguments(opening: str, closing: str, reasoning: dict[str, Any] = _THINK) -> ResponseTemplate:
    calls = {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": _NAMED_CALL}
    return _template(reasoning, calls, {})


_HERMES = _template(
    _THINK,
    {
        "open": "<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    {},
)
_QWEN_CODER = _tagged_arguments(
    r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    r"</tool_call>\s*",
    r"<parameter=(?P<key>[^>\n]+)>(?P<value>.*?)</parameter>",
)
_GLM = _tagged_arguments(
    r"<tool_call>\s*(?P<name>[^\s<]+)",
    r"</tool_call>\s*",
    r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)
_DEEPSEEK = _json_arguments(
    # V3 writes the type and a fenced block around the name and the arguments, and V3.1 only the separator between them.
    "(?:<\uff5ctool\u2581calls\u2581begin\uff5c>)?<\uff5ctool\u2581call\u2581begin\uff5c>"
    "(?:function<\uff5ctool\u2581sep\uff5c>)?(?P<name>[^\\s<]+)(?:\n```json|<\uff5ctool\u2581sep\uff5c>)",
    "(?:```)?<\uff5ctool\u2581call\u2581end\uff5c>\\s*(?:<\uff5ctool\u2581calls\u2581end\uff5c>)?",
)
_MISTRAL = _json_arguments(
    r"\[TOOL_CALLS\](?P<name>[^\s\[]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])", {"open": "[THINK]", "close": "[/THINK]"}
)
_LLAMA = _json_arguments(r'\A\s*(?:<\|python_tag\|>)?\{"name": "(?P<name>[^"]+)", "parameters":', r"\}\s*\Z")
_GEMMA = _template(
    {"open": "<|channel>thought", "close": "<channel|>"},
    {
        "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{]+)",
        "close_pattern": r"<tool_call\|>\s*",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED_CALL,
    },
    {},
)
_HARMONY = _template(
    {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    {
        # The recipient may stand before the channel or after it.
        "open_pattern": r"to=functions\.(?P<name>[^\s<]+).{0,80}?<\|message\|>",
        "close": "<|call|>",
        "content": "json",
        "transform": _NAMED_CALL,
    },
    {"open_pattern": r"<\|channel\|>final.{0,80}?<\|message\|>", "close": ["<|return|>", "<|end|>"]},
)

# Each key is a marker that only this family's chat template or added tokens hold. The first that is found counts.
_FAMILIES = {
    "<|channel|>": _HARMONY,
    "<|tool_call>": _GEMMA,
    "<arg_key>": _GLM,
    "<function=": _QWEN_CODER,
    "<tool_call>": _HERMES,
    "<\uff5ctool\u2581calls\u2581begin\uff5c>": _DEEPSEEK,
    "[ARGS]": _MISTRAL,
    '"parameters": dictionary of argument name': _LLAMA,
}


def known_response_template(chat_template: str, added_tokens: list[str]) -> ResponseTemplate | None:
    """Return the response template of the family that a tokenizer belongs to, or None."""
    for text in (chat_template, " ".join(added_tokens)):
        for marker, template in _FAMILIES.items():
            if marker in text:
                return template
    return None
