"""The record of an episode: the tokens of its calls as a tree, its messages, and what happened in it."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longstraw.data.conversation.messages import Messages
from longstraw.data.tokens import Ids, common_length

_MOST_SHOWN_CHARACTERS = 32_000  # of one message in a sample


def ids_as_text(ids: Ids) -> str:
    """Return ids as base64, which JSON holds in a tenth of the memory that a list would take."""
    return base64.b64encode(ids.astype("<i4").tobytes()).decode()


def ids_from_text(text: str) -> Ids:
    return np.frombuffer(base64.b64decode(text), "<i4").astype(np.int32)


@dataclass(frozen=True)
class EpisodeBranch:
    """Tokens that follow the first `at` of an earlier branch's sequence."""

    base: int  # that branch's number; it means nothing if `at` is 0
    at: int
    ids: Ids
    trained: NDArray[np.bool_]  # true at each token that the model drew


class Branches:
    """The tokens of an episode's calls. A call whose prompt holds a whole branch extends it, and any other adds one."""

    def __init__(self, branches: Sequence[EpisodeBranch] = ()) -> None:
        self._branches = list(branches)

    def __iter__(self) -> Iterator[EpisodeBranch]:
        return iter(self._branches)

    def __len__(self) -> int:
        return len(self._branches)

    @classmethod
    def from_record(cls, record: Sequence[Mapping[str, Any]]) -> Self:
        branches = []
        for each in record:
            ids = ids_from_text(each["ids"])
            trained = np.zeros(len(ids), bool)
            trained[ids_from_text(each["trained"])] = True
            branches.append(EpisodeBranch(each["base"], each["at"], ids, trained))
        return cls(branches)

    def as_record(self) -> list[dict[str, Any]]:
        records = []
        for branch in self:
            trained = ids_as_text(np.flatnonzero(branch.trained).astype(np.int32))
            records.append({"base": branch.base, "at": branch.at, "ids": ids_as_text(branch.ids), "trained": trained})
        return records

    @property
    def first_prompt(self) -> Ids:
        first = self._branches[0]
        return first.ids[: first.trained.argmax()]

    @property
    def drawn(self) -> list[int]:
        """The tokens that the model drew, by branch and then by position."""
        return [token for branch in self for token in branch.ids[branch.trained].tolist()]

    def sequence(self, number: int) -> Ids:
        """Return all tokens from position 0 to the end of a branch."""
        branch = self._branches[number]
        parts, stop = [branch.ids], branch.at
        while stop:
            branch = self._branches[branch.base]
            parts.append(branch.ids[: max(0, stop - branch.at)])
            stop = min(stop, branch.at)
        return np.concatenate(parts[::-1])

    def add(self, prompt: Ids, response: Sequence[int], mask: Sequence[int] | None = None) -> int:
        """Add a call, and return its branch's number. `mask` is 0 at any token that the model did not draw."""
        shared: list[int] = []
        for branch in self:
            before = min(shared[branch.base], branch.at) if branch.at else 0
            shared.append(before + common_length(branch.ids, prompt[before:]) if before == branch.at else before)
        is_whole = [count == branch.at + len(branch.ids) for count, branch in zip(shared, self, strict=True)]
        base = max(range(len(self)), key=lambda number: (shared[number], is_whole[number]), default=0)
        at = shared[base] if shared else 0

        ids = np.concatenate([prompt[at:], np.array(response, np.int32)])
        trained = np.zeros(len(ids), bool)
        trained[len(prompt) - at :] = True if mask is None else mask
        if not (shared and is_whole[base]):
            self._branches.append(EpisodeBranch(base, at, ids, trained))
            return len(self) - 1
        old = self._branches[base]
        ids, trained = np.concatenate([old.ids, ids]), np.concatenate([old.trained, trained])
        self._branches[base] = EpisodeBranch(old.base, old.at, ids, trained)
        return base


@dataclass
class Episode:
    """What a `Trajectory` of several calls has beside its ids. Its trained tokens are the branches', in their order."""

    branches: Branches = field(default_factory=Branches)
    # Each message of each call, once, in the order of their coming. The prompt's may be shortened.
    messages: Messages = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # for each, the index of the one before it in its call, or -1
    trained_messages: list[int] = field(default_factory=list)  # the indices of those that the model wrote
    turns: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    cut_results: int = 0
    overflowed: bool = False  # it ran out of context, or a tool's result did not fit
    failure: str | None = None  # the type of the exception that ended it
    own_rewards: dict[str, float | None] = field(default_factory=dict)  # the agent's or the environment's, by name
    columns: dict[str, Any] = field(default_factory=dict)  # for the reward functions
    environment: dict[str, Any] | None = None  # the numbers among its environment's attributes, and its observation

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{**record, "branches": Branches.from_record(record["branches"])})

    def as_record(self) -> dict[str, Any]:
        return {**vars(self), "branches": self.branches.as_record()}

    def as_sample(self) -> dict[str, Any]:
        """Return the fields that `samples.jsonl` and `generations.jsonl` have for an episode."""
        messages = [{**each, "content": shortened(each["content"], _MOST_SHOWN_CHARACTERS)} for each in self.messages]
        sample: dict[str, Any] = {"messages": messages, "trained_messages": self.trained_messages}
        if self.parents != list(range(-1, len(self.parents) - 1)):
            sample["message_parents"] = self.parents
        return {**sample, "failure": self.failure} if self.failure else sample

    def add_message(self, message: Mapping[str, Any], parent: int | None = None, is_trained: bool = False) -> int:
        """Add a message after `parent`, by default the last one, and return its index."""
        index = len(self.messages)
        self.messages.append(dict(message))
        self.parents.append(index - 1 if parent is None else parent)
        if is_trained:
            self.trained_messages.append(index)
        return index


def shortened(text: str, most: int) -> str:
    """Return at most about `most` characters of a text: its two ends, and a note of what lay between them."""
    if len(text) <= most:
        return text
    head = most // 2
    return f"{text[:head]}\n[... {len(text) - most:,} characters are left out ...]\n{text[len(text) - most + head :]}"
