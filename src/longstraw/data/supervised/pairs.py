"""The data of `dpo`: a prompt with a chosen and a rejected completion."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import numpy as np

from longstraw.data.conversation.columns import read_part, read_prompt
from longstraw.data.conversation.messages import Messages, Notices
from longstraw.data.conversation.texts import common_prefix_length
from longstraw.data.conversation.token_tree import Branch, TokenTree
from longstraw.data.parsing.columns import has_column
from longstraw.data.supervised.arrays import Arrays
from longstraw.data.supervised.dialogues import Dialogues
from longstraw.data.supervised.records import RECORD, Schema
from longstraw.data.supervised.whole_encoder import WholeEncoder
from longstraw.data.tables.table import BadRow, Values
from longstraw.data.tokens import Ids

SIDES = ("chosen", "rejected")
_PROMPT_ALIASES = ("conversations",)

Part = str | Messages


@dataclass(frozen=True)
class Pair:
    """A row's tokens. As a `TokenTree`, the chosen completion ends the trunk, and the rejected one is a branch."""

    prompt: Ids
    chosen: Ids
    rejected: Ids

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls.from_tree(TokenTree.from_arrays(arrays))

    @classmethod
    def from_tree(cls, tree: TokenTree) -> Self:
        (branch,) = tree.branches
        return cls(tree.ids[: branch.at + 1], tree.ids[branch.at + 1 :], branch.ids[1:])

    def as_tree(self) -> TokenTree:
        ids = np.concatenate([self.prompt, self.chosen])
        branch_ids = np.concatenate([self.prompt[-1:], self.rejected])
        branch = Branch(len(self.prompt) - 1, branch_ids, np.arange(len(branch_ids)) > 0)
        return TokenTree(ids, np.arange(len(ids)) >= len(self.prompt), [branch])


class PairEncoder(WholeEncoder):
    @property
    def schema(self) -> Schema:
        return Schema((("prompt", *SIDES), SIDES), aliases={"prompt": _PROMPT_ALIASES})

    def _tree(self, columns: Values, notices: Notices) -> tuple[TokenTree, bool]:
        sides = [read_part(columns[name], name, notices) for name in SIDES]
        if sides[0] == sides[1]:
            raise BadRow("'chosen' and 'rejected' are the same, so there is nothing to prefer")
        holds_prompt = all(isinstance(side, list) and side[0]["role"] in ("system", "user") for side in sides)
        if "prompt" in columns and not holds_prompt:
            prompt = read_prompt(columns["prompt"], self._config.prompt_column, columns[RECORD], notices)
        elif not holds_prompt and (name := self._prompt_column_of(columns[RECORD])):
            raise BadRow(f"{name!r} is empty")  # two completions may begin alike by chance
        else:
            prompt, sides = _shared_start(*sides)
        for name, side in zip(SIDES, sides, strict=True):
            if _is_empty(side):
                raise BadRow(f"'{name}' has no response")

        (chosen, rejected), shared = self._joined(prompt, sides, columns, notices)
        if not shared:
            raise BadRow("'chosen' and 'rejected' do not begin with the same prompt")
        if np.array_equal(chosen, rejected):
            raise BadRow("'chosen' and 'rejected' give the same tokens, so there is nothing to prefer")
        pair = Pair(chosen[:shared], chosen[shared:], rejected[shared:])
        if not (len(pair.chosen) and len(pair.rejected)):
            raise BadRow("the chat template writes nothing for one of its responses")
        return pair.as_tree(), all(isinstance(part, str) for part in (prompt, *sides))

    def _prompt_column_of(self, record: Values) -> str | None:
        """Return the name of the column that should hold this record's prompt, if any should."""
        present = (name for name in ("prompt", *_PROMPT_ALIASES) if has_column(record, name))
        return self._config.prompt_column or next(present, None)

    def _used_columns(self, columns: Values, is_plain_text: bool) -> set[str]:
        return (super()._used_columns(columns, is_plain_text) | set(_PROMPT_ALIASES)) - {"system"}


class Pairs(Dialogues):
    def __init__(self, *arguments: Any) -> None:
        self._longest_by_prompt: dict[int, int] = {}  # the longest completion that follows each length of prompt
        super().__init__(*arguments)

    @property
    def longest_prompt(self) -> int:
        return max(self._longest_by_prompt)

    def longest_replayed(self, least_shared: int) -> int:
        """Return the most tokens of a completion, with its prompt where that has no more than `least_shared`."""
        lengths = self._longest_by_prompt.items()
        return max(completion + (prompt - 1 if prompt <= least_shared else 0) for prompt, completion in lengths)

    def _store(self, record_index: int, tree: TokenTree) -> int:
        pair = Pair.from_tree(tree)
        longest = max(len(pair.chosen), len(pair.rejected), self._longest_by_prompt.get(len(pair.prompt), 0))
        self._longest_by_prompt[len(pair.prompt)] = longest
        return super()._store(record_index, tree)


def _shared_start(chosen: Part, rejected: Part) -> tuple[Part, list[Part]]:
    """Return the prompt that both sides begin with, and their rests. A space between belongs to the rests."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        length = common_prefix_length(chosen, rejected)
        if chosen[:length].endswith(" "):
            length -= 1
    elif isinstance(chosen, list) and isinstance(rejected, list):
        length = sum(1 for _ in takewhile(lambda both: both[0] == both[1], zip(chosen, rejected, strict=False)))
    else:
        raise BadRow("it has no 'prompt', so 'chosen' and 'rejected' must both be strings, or both be messages")
    if not length:
        raise BadRow("'chosen' and 'rejected' do not begin with the same prompt")
    return chosen[:length], [chosen[length:], rejected[length:]]


def _is_empty(side: Part) -> bool:
    if isinstance(side, str):
        return not side.strip()
    return not any(message["content"].strip() or len(message) > 2 for message in side)
