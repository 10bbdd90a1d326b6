"""A conversation's turns as tokens: one trunk, and a branch wherever a turn met other tokens than the trunk has."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longstraw.data.conversation.texts import common_prefix_length
from longstraw.data.conversation.turns import Turn
from longstraw.data.tables.table import BadRow
from longstraw.data.tokens import Ids, common_length

Mask = NDArray[np.bool_]
Tokenize = Callable[[str], tuple[Ids, Ids]]  # returns the ids, and the character at which each token ends

_KEPT_BESIDE_A_CUT = 32  # tokens at each end of the run that is cut, where the template and a question are


@dataclass(frozen=True)
class Branch:
    """Tokens that follow the first `at` of the trunk. The first is never trained, so no loss spans the fork."""

    at: int
    ids: Ids
    trained: Mask


@dataclass(frozen=True)
class TokenTree:
    """The tokens of one row. `ids` and `trained` are the trunk, which is the last turn with all that precedes it."""

    ids: Ids
    trained: Mask
    branches: list[Branch] = field(default_factory=list)  # in the order of their turns

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Read what `as_arrays` returned. Without "trained", every token is."""
        ids = arrays["ids"]
        trained = arrays.get("trained", np.ones(len(ids), bool))
        forks = arrays["branches"].tolist() if "branches" in arrays else []
        start = trunk_length = len(ids) - sum(length for _, length in forks)
        branches = []
        for at, length in forks:
            branches.append(Branch(at, ids[start : start + length], trained[start : start + length]))
            start += length
        return cls(ids[:trunk_length], trained[:trunk_length], branches)

    def as_arrays(self) -> dict[str, NDArray[Any]]:
        """Return "ids" and "trained" of the trunk and then each branch, and any "branches" as [at, length] rows."""
        parts: list[TokenTree | Branch] = [self, *self.branches]
        arrays: dict[str, NDArray[Any]] = {
            "ids": np.concatenate([part.ids for part in parts]),
            "trained": np.concatenate([part.trained for part in parts]),
        }
        if self.branches:
            arrays["branches"] = np.array([[branch.at, len(branch.ids)] for branch in self.branches], np.int32)
        return arrays

    @property
    def longest(self) -> int:
        """The most tokens that the model sees at once."""
        return max([len(self.ids), *(branch.at + len(branch.ids) for branch in self.branches)])

    @property
    def first_prompt(self) -> Ids:
        """The tokens before the first trained one of the conversation."""
        prompts = [self.ids[: self.trained.argmax()]]
        for branch in self.branches[:1]:
            prompts.append(np.concatenate([self.ids[: branch.at], branch.ids[: branch.trained.argmax()]]))
        return min(prompts, key=len)

    def start(self, length: int) -> Self:
        """Return what lies within the first `length` positions. The trunk has no trained token only if nothing has."""
        branches = []
        for branch in self.branches:
            own = slice(max(0, length - branch.at))
            if branch.trained[own].any():
                branches.append(Branch(branch.at, branch.ids[own], branch.trained[own]))
        if self.trained[:length].any() or not branches:
            return type(self)(self.ids[:length], self.trained[:length], branches)
        last = max(branches, key=lambda branch: branch.at)
        ids = np.concatenate([self.ids[: last.at], last.ids])
        trained = np.concatenate([self.trained[: last.at], last.trained])
        return type(self)(ids, trained, [branch for branch in branches if branch is not last])

    def cut_to(self, limit: int) -> Self:
        """Return the tree without the middle of the trunk's longest untrained run, so that it fits in `limit`."""
        excess = self.longest - limit
        forks = [branch.at for branch in self.branches]
        boundaries = np.unique([-1, *np.flatnonzero(self.trained), *forks, len(self.ids)])
        longest = int(np.diff(boundaries).argmax())
        run_start = int(boundaries[longest]) + 1
        left_in_run = int(boundaries[longest + 1]) - run_start - excess
        start = run_start + left_in_run // 2
        branches = [replace(each, at=each.at - excess) if each.at > start else each for each in self.branches]
        removed = slice(start, start + excess)
        cut = type(self)(np.delete(self.ids, removed), np.delete(self.trained, removed), branches)
        if left_in_run < 2 * _KEPT_BESIDE_A_CUT or cut.longest > limit:
            raise BadRow(f"it is {excess:,} tokens too long, and cannot be cut so far without loss of what it teaches")
        return cut


def trained_mask(ends: Ids, stretches: Iterable[range]) -> Mask:
    """Return a mask of the tokens that overlap these ranges of characters, given where each token ends."""
    trained = np.zeros(len(ends), bool)
    for stretch in stretches:
        first, stop = ends.searchsorted([stretch.start, stretch.stop], "right")
        if stop == 0 or ends[stop - 1] < stretch.stop:  # the stretch ends inside a token
            stop += 1
        trained[first:stop] = True
    return trained


@dataclass
class _Text:
    """The text of one turn, and the characters that it trains for that turn and for earlier ones that it holds."""

    text: str
    trained: list[range]


def build_tree(turns_latest_first: Iterable[Turn], tokenize: Tokenize, added_tokens: Mapping[int, str]) -> TokenTree:
    """Put each turn on the trunk if the trunk begins with it, and otherwise on a branch. It is trained once."""
    turns = iter(turns_latest_first)
    last = next(turns)
    trunk = _Trunk(last.prompt + last.drawn, tokenize, added_tokens)
    on_trunk = [range(len(last.prompt), len(trunk.text))]
    branches = []
    growing: _Text | None = None
    for turn in turns:
        text = turn.prompt + turn.drawn
        drawn = range(len(turn.prompt), len(text))
        if trunk.text.startswith(text):
            on_trunk.append(drawn)
        elif growing and growing.text.startswith(text):
            growing.trained.append(drawn)
        else:
            if growing:
                branches.append(trunk.branch(growing))
            growing = _Text(text, [drawn])
    if growing:
        branches.append(trunk.branch(growing))
    trained = trained_mask(trunk.ends, on_trunk)
    trained[:1] = False  # there is nothing to predict the first token from
    return TokenTree(trunk.ids, trained, branches[::-1])


class _Trunk:
    def __init__(self, text: str, tokenize: Tokenize, added_tokens: Mapping[int, str]) -> None:
        self.text = text
        self.ids, self.ends = tokenize(text)
        self._tokenize = tokenize
        self._added_tokens = added_tokens
        self._added_positions = np.flatnonzero(np.isin(self.ids, list(added_tokens)))

    def branch(self, other: _Text) -> Branch:
        """Return the tokens of `other` from where they leave the trunk's."""
        shared = min(common_prefix_length(self.text, other.text), other.trained[-1].start)
        skipped_tokens, skipped_characters = self._last_added_token(shared)
        ids, ends = self._tokenize(other.text[skipped_characters:])
        trained = trained_mask(ends + skipped_characters, other.trained)
        trained[:1] = False
        fork = min(common_length(self.ids[skipped_tokens:], ids), max(0, int(trained.argmax()) - 1))
        return Branch(skipped_tokens + fork, ids[fork:], trained[fork:])

    def _last_added_token(self, characters: int) -> tuple[int, int]:
        """Return the position and the character of the last added token within so many characters, or zeros.

        A tokenizer first splits its text at added tokens, so tokenizing can begin anew at one.
        """
        count = int(self.ends[self._added_positions].searchsorted(characters, "right"))
        if not count:
            return 0, 0
        position = int(self._added_positions[count - 1])
        earliest = int(self.ends[position - 1]) if position else 0
        start = self.text.find(self._added_tokens[int(self.ids[position])], earliest, int(self.ends[position]))
        return (position, start) if start >= 0 else (0, 0)
