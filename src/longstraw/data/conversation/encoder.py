"""Turning conversations into the text and the tokens that the model gets, for sampling and for training."""

from functools import cached_property
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation import version1
from longstraw.data.conversation.columns import Conversation
from longstraw.data.conversation.messages import Message, Notices, is_trained, with_reasoning_apart
from longstraw.data.conversation.omissions import TOOLS_LEFT_OUT, Omissions
from longstraw.data.conversation.quoting import Quoting, QuotingTokenizer
from longstraw.data.conversation.template import ChatTemplate, template_source
from longstraw.data.conversation.token_tree import TokenTree, build_tree, trained_mask
from longstraw.data.conversation.turns import Turn, TurnRenderer
from longstraw.data.tables.table import BadRow
from longstraw.data.tables.text import require_text
from longstraw.data.tokens import Ids, tokenize_with_ends

NOTHING_TO_LEARN = "it has no token to learn from, as the assistant says nothing in it"
QUOTES_A_TOKEN = (
    "its text quotes a control token, which is tokenized as text. To make it that token, set split_special_tokens to "
    "false"
)
_NO_STOP_TOKEN = "the chat template ends a turn with no control token, so only stop_strings can stop the trained model"


class ConversationEncoder:
    """Renders conversations with a tokenizer's chat template. Any thread may use it.

    The text that it returns may hold the marks of `quoting.py`, so tokenize it with `tokenizer_for`.
    """

    def __init__(self, tokenizer: Any, config: LongStrawConfig) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._quoting_tokenizer = QuotingTokenizer(tokenizer)
        self._added_tokens = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        self._by_source: dict[str, _Renderer] = {}

    def tokenizer_for(self, text: str) -> Any:
        return self._quoting_tokenizer.for_text(text)

    def quoted(self, text: str) -> str:
        """Return a document's text as it stands in a rendered prompt."""
        return self._renderer_for(None).quote(text)

    def prompt(self, conversation: Conversation, notices: Notices | None = None) -> str:
        """Return the text from which the model answers. Nothing is looked for unless there is a set for `notices`."""
        renderer = self._renderer_for(conversation.options.get("tools"))
        add_generation_prompt = bool(renderer.template.options.get("add_generation_prompt", True))
        if self._config.parser_version == 1:
            return renderer.template.apply(renderer.quoted(conversation).messages, {}, add_generation_prompt)
        quoted = renderer.quoted(renderer.with_own_reasoning(conversation))
        text = renderer.template.render(quoted.messages, quoted.options, add_generation_prompt)
        if notices is not None:
            notices |= renderer.omissions(conversation)
        return text

    def whole(self, conversation: Conversation, notices: Notices) -> str:
        """Return the text of a finished conversation, as the template writes it at once."""
        renderer = self._renderer_for(conversation.options.get("tools"))
        quoted = renderer.quoted(renderer.with_own_reasoning(conversation))
        notices |= renderer.omissions(conversation)
        return renderer.template.render(quoted.messages, quoted.options)

    def turn(self, conversation: Conversation, response: Message) -> Turn:
        """Return the text that the model would draw to give this response to the conversation, and its prompt."""
        renderer = self._renderer_for(conversation.options.get("tools"))
        quoted = renderer.quoted(conversation)
        return TurnRenderer(renderer.template, quoted.options, set()).turn(quoted.messages, response)

    def writes_calls(self, conversation: Conversation) -> bool:
        return self._renderer_for(conversation.options.get("tools")).template.writes_calls

    def tree(self, conversation: Conversation, first_trained: int, notices: Notices) -> TokenTree:
        """Return the tokens that train the assistant's messages from the index `first_trained` on."""
        renderer = self._renderer_for(conversation.options.get("tools"))
        template = renderer.template
        if self._config.parser_version == 1:
            quoted = renderer.quoted(conversation)
            text, stretches = version1.render_whole(template, quoted, first_trained, self._tokenizer)
            ids, ends = self._tokenize(text)
            return TokenTree(ids, trained_mask(ends, stretches))

        conversation = renderer.with_own_reasoning(conversation)
        quoted = renderer.quoted(conversation)
        messages = quoted.messages
        indices = [index for index in range(first_trained, len(messages)) if is_trained(messages[index])]
        if not indices:
            raise BadRow(NOTHING_TO_LEARN)
        notices |= renderer.omissions(conversation)
        if not template.writes_calls and any("tool_calls" in message for message in messages):
            raise BadRow("it has tool calls, which the chat template does not write")
        if not template.writes_calls and TOOLS_LEFT_OUT in notices:
            raise BadRow("it has 'tools', which the chat template does not write")
        if quoted != conversation:
            notices.add(QUOTES_A_TOKEN)
        if not template.ending.has_stop_token:
            notices.add(_NO_STOP_TOKEN)
        turns = TurnRenderer(template, quoted.options, notices).latest_first(messages, indices)
        return build_tree(turns, self._tokenize, self._added_tokens)

    def _tokenize(self, text: str) -> tuple[Ids, Ids]:
        require_text(text)
        return tokenize_with_ends(self.tokenizer_for(text), text)

    def _renderer_for(self, tools: Any) -> "_Renderer":
        tools = tools or (self._config.chat_template_kwargs or {}).get("tools")
        source = template_source(self._tokenizer, self._config, tools)
        if source not in self._by_source:
            template = ChatTemplate(self._tokenizer, source, self._config)
            self._by_source[source] = _Renderer(template, self._config.split_special_tokens)
        return self._by_source[source]


class _Renderer:
    """A template, with the helpers that are made for it."""

    def __init__(self, template: ChatTemplate, splits_special_tokens: bool) -> None:
        self.template = template
        self.quote = Quoting(template.control_tokens if splits_special_tokens else ())
        self._splits_special_tokens = splits_special_tokens

    @cached_property
    def omissions(self) -> Omissions:
        return Omissions(self.template)

    @cached_property
    def _quote_in_answer(self) -> Quoting:
        return Quoting(self.template.frame_tokens)

    def with_own_reasoning(self, conversation: Conversation) -> Conversation:
        """Turn `<think>` blocks into reasoning fields, for a family to which those tags would be part of the answer."""
        if not self.template.writes_reasoning_without_think_tags:
            return conversation
        return Conversation(list(map(with_reasoning_apart, conversation.messages)), conversation.options)

    def quoted(self, conversation: Conversation) -> Conversation:
        """Mark the control tokens that the conversation quotes. The assistant's own, such as `<think>`, are not."""
        if not self._splits_special_tokens:
            return conversation
        messages = []
        for message in conversation.messages:
            quoted = self.quote(message)
            if message["role"] == "assistant":
                quoted["content"] = self._quote_in_answer(message["content"])
            messages.append(quoted)
        return Conversation(messages, self.quote(conversation.options))
