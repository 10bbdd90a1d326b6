"""Each of the assistant's turns as the model would have met it: the prompt that it got, and the text that it drew.

A template may write a turn otherwise once later ones follow, most often by dropping its thinking. So each turn is
rendered as the last of its conversation, after the generation prompt of the messages before it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from longstraw.data.conversation.dialect import ANSWER, SAMPLE_ANSWER
from longstraw.data.conversation.messages import Message, Messages, Notices
from longstraw.data.conversation.quoting import unique_text
from longstraw.data.conversation.template import ChatTemplate, Options, ThoughtTags, shared_start
from longstraw.data.conversation.texts import common_prefix_length
from longstraw.data.tables.table import BadRow

_ANCHOR = unique_text("anchor")
_HIDING = unique_text("hiding")  # inside a tag, it hides the tag from the template
_BLOCK_TURNS = 32
_REASONING_LEFT_OUT = "the assistant's reasoning is not trained, as the chat template does not write it"
_THINKING_IS_OFF = (
    "the assistant's reasoning is not trained, as the model's prompt turns thinking off. Turn it on in "
    "chat_template_kwargs, which for most models is enable_thinking"
)


@dataclass(frozen=True)
class Turn:
    prompt: str
    drawn: str  # through the token that stops the model


class TurnRenderer:
    """Renders the turns of one conversation, and adds to `notices` what it cannot train as the data has it."""

    def __init__(self, template: ChatTemplate, options: Options, notices: Notices) -> None:
        self._template = template
        self._options = options
        self._notices = notices

    def latest_first(self, messages: Messages, indices: list[int]) -> Iterator[Turn]:
        """Yield the turns of the messages at `indices`, from the last to the first."""
        for start in reversed(range(0, len(indices), _BLOCK_TURNS)):
            block = indices[start : start + _BLOCK_TURNS]
            shortcut = None
            if start and len(block) > 2:
                shortcut = self._shortcut(messages, range(indices[0], indices[start - 1]), block)
            for index in reversed(block):
                turn = shortcut(index) if shortcut else None
                yield turn or self.turn(messages[:index], messages[index])

    def turn(self, earlier: Messages, message: Message) -> Turn:
        """Return one turn. Its reasoning is trained where the model would have drawn it."""
        tags = self._template.thought_tags
        prompt = self._generation_prompt(earlier, message)
        thought, answer = _thought_and_answer(message, tags)
        if tags and tags.closing in answer:  # a template would take all before that tag for reasoning
            message = {**message, "content": message["content"].removesuffix(answer) + _hidden(answer, tags)}
        turn = self._as_written(earlier, message, prompt)
        if answer.strip() not in turn.drawn:
            part = "the text beside a tool call" if message.get("tool_calls") else "a part of the assistant's answer"
            self._notices.add(f"the chat template leaves out {part}")
        elif answer.strip() and message.get("tool_calls") and self._template.moves_text_past_result:
            self._notices.add("the chat template moves the text beside a tool call to after the tool's result")
        if not thought:
            return turn
        if tags is None:
            if thought not in turn.drawn:
                self._notices.add(_REASONING_LEFT_OUT)
            return turn

        is_written = thought in turn.drawn.rpartition(tags.closing)[0]
        plain = {name: value for name, value in message.items() if name != "reasoning_content"}
        prompt_end = prompt[-100:].rstrip()
        if prompt_end.endswith(tags.closing):
            is_turned_off = {**self._template.options, **self._options}.get("enable_thinking") is False
            if is_written and tags.overrides_empty_thought and not is_turned_off:
                return turn
            self._notices.add(_THINKING_IS_OFF)
            return self._as_written(earlier, {**plain, "content": _hidden(answer, tags)}, prompt)
        if is_written:
            return turn

        # The template has dropped the thought. It cannot drop text whose tags it does not see.
        if "reasoning_content" not in message:
            content = message["content"]
        elif prompt_end.endswith(tags.opening):
            content = f"{tags.opening}\n{thought}\n{tags.closing}\n\n{answer}"
        else:
            self._notices.add(_REASONING_LEFT_OUT)
            return turn
        return self._as_written(earlier, {**plain, "content": _hidden(content, tags)}, prompt)

    def _generation_prompt(self, earlier: Messages, message: Message) -> str:
        if earlier:
            return self._render(earlier, add_generation_prompt=True)
        # A conversation that the assistant opens has none, so its place is taken by what precedes any first answer.
        return shared_start(self._render([SAMPLE_ANSWER]).partition(ANSWER)[0], self._render([message]))

    def _as_written(self, earlier: Messages, message: Message, prompt: str) -> Turn:
        """Return the turn as the template writes it after `prompt`, its generation prompt."""
        whole = self._render([*earlier, message])
        if whole.startswith(prompt):
            drawn = whole[len(prompt) :]
        else:
            prompt, drawn = self._aligned(earlier, message, prompt, whole)

        ending = self._template.ending
        drawn = drawn.removesuffix(ending.surplus)
        if not drawn.strip():
            raise BadRow(f"the chat template leaves out message {len(earlier) + 1}, which is the assistant's")
        drawn += ending.after_call if message.get("tool_calls") else ending.after_answer
        return Turn(prompt, drawn)

    def _aligned(self, earlier: Messages, message: Message, prompt: str, whole: str) -> tuple[str, str]:
        """Return a prompt and the text drawn after it, where `whole` does not begin with the generation prompt.

        The two are compared from the end of the previous message on, as their earlier turns may differ.
        """
        anchored = [*earlier[:-1], {**earlier[-1], "content": earlier[-1]["content"] + _ANCHOR}]
        _, found, prompt_end = self._render(anchored, add_generation_prompt=True).rpartition(_ANCHOR)
        _, found_again, whole_end = self._render([*anchored, message]).rpartition(_ANCHOR)
        if not (found and found_again and prompt.endswith(prompt_end)):
            prompt_end, whole_end = prompt, whole
        header = shared_start(prompt_end, whole_end)
        prefill, drawn = prompt_end[len(header) :], whole_end[len(header) :]
        without_prefill = prompt.removesuffix(prefill)

        tags = self._template.thought_tags
        if tags is None:
            return prompt, drawn
        thought, closing, answer = drawn.partition(tags.closing)
        if tags.closing in prefill and closing:
            if not thought.replace(tags.opening, "").strip():  # both have an empty thought
                return prompt, answer.lstrip("\n")
            opening = "".join(header.partition(tags.opening)[1:])
            return without_prefill.removesuffix(opening), opening + drawn
        if tags.opening in prefill and tags.closing not in prefill + drawn:  # the answer must not pass for a thought
            return without_prefill, drawn
        return prompt, drawn

    def _shortcut(self, messages: Messages, skipped: range, block: list[int]) -> Callable[[int], Turn | None] | None:
        """Return a function that renders the block's turns without the `skipped` messages, whose text it puts back.

        Otherwise the time for a conversation would grow with the square of its turns. There is no shortcut unless it
        gives the block's last turn exactly, so none where the template rewrites the skipped messages meanwhile.
        """

        def shortened(index: int) -> Turn:
            return self.turn([*messages[: skipped.start], *messages[skipped.stop : index]], messages[index])

        first, last = block[0], block[-1]
        try:
            full, short = self.turn(messages[:first], messages[first]).prompt, shortened(first).prompt
            shared_end = common_prefix_length(full[::-1], short[::-1])
            full_start, short_start = full[: len(full) - shared_end], short[: len(short) - shared_end]

            def restored(index: int) -> Turn | None:
                turn = shortened(index)
                if not turn.prompt.startswith(short_start):
                    return None
                return Turn(full_start + turn.prompt[len(short_start) :], turn.drawn)

            return restored if restored(last) == self.turn(messages[:last], messages[last]) else None
        except BadRow:
            return None

    def _render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        return self._template.render(messages, self._options, add_generation_prompt).replace(_HIDING, "")


def _hidden(text: str, tags: ThoughtTags) -> str:
    """Return the text with its thinking tags hidden from the template."""
    for tag in (tags.opening, tags.closing):
        text = text.replace(tag, tag[0] + _HIDING + tag[1:])
    return text


def _thought_and_answer(message: Message, tags: ThoughtTags | None) -> tuple[str, str]:
    """Return a message's reasoning, from its field or from a thinking block in its content, and its other content."""
    content = message["content"]
    if "reasoning_content" in message or tags is None or tags.closing not in content:
        return message.get("reasoning_content", "").strip(), content
    thought, _, answer = content.partition(tags.closing)
    return thought.rpartition(tags.opening)[2].strip(), answer.lstrip("\n")
