"""Finding the parts of a conversation that its chat template leaves out."""

from functools import lru_cache

from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.dialect import FUNCTION, SAMPLE_QUESTION
from longstraw.data.conversation.messages import STANDARD_ROLES, Message, Notices
from longstraw.data.conversation.quoting import unique_text
from longstraw.data.conversation.template import ChatTemplate
from longstraw.errors import brief

Shape = tuple[tuple[str, int], ...]  # each message's role, and its number of tool calls

TOOLS_LEFT_OUT = "the chat template does not write 'tools'"
_STANDARD_FIELDS = frozenset(("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "weight"))
_MARK = unique_text("part")
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": FUNCTION,
        "description": "A sample.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A sample."}}},
    },
}


class Omissions:
    """Renders a marked sample of each conversation's shape, to see which of its parts the template writes."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._of_shape = lru_cache(maxsize=1024)(self._left_out)
        self._writes_name = lru_cache(maxsize=64)(self._name_is_written)
        sample = template.try_render([SAMPLE_QUESTION], {"tools": [_SAMPLE_TOOL]}, add_generation_prompt=True)
        self._writes_tools = FUNCTION in sample or not sample  # one that refuses the sample does read tools

    def __call__(self, conversation: Conversation) -> Notices:
        """Return a notice for each kind of part that the model will not see."""
        messages, source = conversation.messages, self._template.source
        notices = set(self._of_shape(tuple((each["role"], len(each.get("tool_calls", ()))) for each in messages)))
        for message in messages:
            for field in message.keys() - _STANDARD_FIELDS:
                is_read = self._writes_name(message["role"]) if field == "name" else field in source
                if not is_read:
                    notices.add(f"the chat template does not read the message field {brief(field)}")
        for option in conversation.options:
            if option == "tools" and not self._writes_tools:
                notices.add(TOOLS_LEFT_OUT)
            elif option not in source:
                notices.add(f"the chat template does not read {brief(option)}")
        return notices

    def _name_is_written(self, role: str) -> bool:
        """Return whether a message's `name` is written. A tool's need not be, as the call has it."""
        named = {"role": role, "content": "Text.", "name": _MARK}
        messages = [SAMPLE_QUESTION, named] if role == "assistant" else [named]
        return role == "tool" or _MARK in self._template.try_render(messages)

    def _left_out(self, shape: Shape) -> Notices:
        if shape[-1] == ("assistant", 0) and len(shape) > 1:  # some write the system message only into a prompt
            shape = shape[:-1]
        messages = [_marked_message(index, role, calls) for index, (role, calls) in enumerate(shape)]
        text = self._template.try_render(messages, add_generation_prompt=shape[-1][0] != "assistant")
        if not text:  # the real messages will be refused too, with the cause
            return set()
        written = {piece.partition("x")[0] for piece in text.split(_MARK)}
        notices = set()
        for index, (role, calls) in enumerate(shape):
            if not calls and str(index) not in written:
                notices.add(f"the chat template leaves out a {brief(role)} message")
            elif role not in STANDARD_ROLES:
                notices.add(f"the role {brief(role)} is not a known one, so its messages are only read")
            if any(f"{index}c{number}" not in written for number in range(calls)):
                notices.add("the chat template leaves out a tool call")
        return notices


def _marked_message(index: int, role: str, calls: int) -> Message:
    if not calls:
        return {"role": role, "content": f"{_MARK}{index}x"}
    functions = [{"name": f"{_MARK}{index}c{number}x", "arguments": {}} for number in range(calls)]
    return {"role": role, "content": "", "tool_calls": [{"type": "function", "function": each} for each in functions]}
