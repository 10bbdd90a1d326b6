"""The runs of tokens that several prompts begin with."""

from dataclasses import dataclass, field

import numpy as np

from longstraw.data.tokens import Ids

_MOST_LEVELS = 8  # of shared runs above one prompt


@dataclass(eq=False)
class Run:
    """Tokens that are read once for all the prompts whose path it lies on."""

    ids: Ids


@dataclass(frozen=True)
class Path:
    """A prompt: its runs in order, and then its last token."""

    runs: tuple[Run, ...]
    head: int


@dataclass(eq=False)
class _Node:
    ids: Ids
    children: dict[bytes, "_Node"] = field(default_factory=dict)  # by their first tokens
    heads: dict[int, int] = field(default_factory=dict)  # of the prompts that end here, by their number


class PrefixTree:
    """Holds each shared token once. Fewer than `least_shared` tokens are not worth a pass of their own."""

    def __init__(self, least_shared: int) -> None:
        self._least, self._root = least_shared, _Node(np.empty(0, np.int32))
        self.prompts = self.tokens = 0

    def add(self, prompt: Ids) -> None:
        """Prompts are numbered from 0, in the order they are added."""
        node, rest = self._root, np.asarray(prompt[:-1], np.int32)
        while len(rest):
            child = node.children.get(key := self._key(rest))
            if child is None:
                child = node.children[key] = _Node(rest if len(rest) == len(prompt) - 1 else rest.copy())
                self.tokens += len(rest)
            elif (shared := _common_length(child.ids, rest)) < len(child.ids):
                lower = child
                child = node.children[key] = _Node(lower.ids[:shared])
                lower.ids = lower.ids[shared:]
                child.children[self._key(lower.ids)] = lower
            node, rest = child, rest[len(child.ids) :]
        node.heads[self.prompts] = int(prompt[-1])
        self.prompts += 1

    def paths(self) -> dict[int, Path]:
        """By the prompt's number. Those that share a run are next to each other."""
        found: dict[int, Path] = {}
        stack: list[tuple[_Node, tuple[Run, ...], Ids]] = [(self._root, (), self._root.ids)]
        while stack:
            node, above, left_over = stack.pop()
            ids = np.concatenate([left_over, node.ids]) if len(left_over) else node.ids
            runs = (*above, Run(ids)) if len(ids) or not above else above
            found |= {number: Path(runs, head) for number, head in node.heads.items()}
            is_shared = len(ids) >= self._least and len(above) < _MOST_LEVELS
            below = (runs, ids[:0]) if is_shared else (above, ids)
            stack += [(child, *below) for child in reversed(node.children.values())]
        return found

    def _key(self, ids: Ids) -> bytes:
        return ids[: self._least].tobytes()


def _common_length(a: Ids, b: Ids) -> int:
    differs = a[: len(b)] != b[: len(a)]
    return int(differs.argmax()) if differs.any() else len(differs)
