"""Finding the prefixes that prompts share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from longstraw.data.tokens import Ids, common_length

_MOST_LEVELS = 8  # the most shared segments above one prompt


@dataclass(eq=False)
class Segment:
    """Tokens that are read once, as one span, for all the prompts that contain them."""

    ids: Ids


@dataclass(frozen=True)
class PromptPath:
    """A prompt as its segments in order, and then its last token."""

    segments: tuple[Segment, ...]
    last_token: int  # it starts every response, so that the first response token is scored like all the others

    @property
    def ids(self) -> Ids:
        """Return a copy of all of the prompt's tokens."""
        return np.concatenate([*(segment.ids for segment in self.segments), [self.last_token]], dtype=np.int32)

    @property
    def tokens(self) -> int:
        return sum(len(segment.ids) for segment in self.segments) + 1

    @property
    def middle_segment(self) -> Segment:
        """Return the segment that holds the middle token. Prompts that share it share most of their tokens."""
        stops = np.cumsum([len(segment.ids) for segment in self.segments])
        return self.segments[int(stops.searchsorted(stops[-1] / 2))]


def shared_only_within(paths: Mapping[int, PromptPath], groups: Mapping[int, int]) -> dict[int, PromptPath]:
    """Return the same prompts, of which only those of one group share segments."""
    copies: dict[tuple[Segment, int], Segment] = {}
    parted = {}
    for number, path in paths.items():
        segments = (copies.setdefault((each, groups[number]), Segment(each.ids)) for each in path.segments)
        parted[number] = PromptPath(tuple(segments), path.last_token)
    return parted


@dataclass(eq=False)
class _Node:
    ids: Ids
    children: dict[bytes, "_Node"] = field(default_factory=dict)  # keyed by their first tokens
    # The last token of each prompt that ends here, keyed by the prompt's number.
    last_tokens: dict[int, int] = field(default_factory=dict)


class PrefixTrie:
    """A radix trie that holds each shared token once. Fewer than `least_shared` are not worth a pass of their own."""

    def __init__(self, least_shared: int, most_levels: float = _MOST_LEVELS) -> None:
        self._most_levels = most_levels
        self._least_shared = least_shared
        self._root = _Node(np.empty(0, np.int32))
        self.prompts = 0
        self.tokens = 0  # how many tokens the trie holds

    def add(self, prompt: Ids) -> None:
        """Add a prompt. Prompts are numbered from 0, in the order they are added."""
        node = self._root
        rest = np.asarray(prompt[:-1], np.int32)
        while len(rest):
            key = self._key(rest)
            if key in node.children:
                node.children[key] = self._split(node.children[key], rest)
            else:
                # A view of the prompt's end would keep the whole prompt in memory.
                is_whole_prompt = len(rest) == len(prompt) - 1
                node.children[key] = _Node(rest if is_whole_prompt else rest.copy())
                self.tokens += len(rest)
            node = node.children[key]
            rest = rest[len(node.ids) :]
        node.last_tokens[self.prompts] = int(prompt[-1])
        self.prompts += 1

    def paths(self) -> dict[int, PromptPath]:
        """Return each prompt by its number, in an order that keeps those with a shared segment together."""
        paths: dict[int, PromptPath] = {}
        # Each entry: a node, the segments above it, and the tokens between those and it, which were too few to share.
        stack: list[tuple[_Node, tuple[Segment, ...], Ids]] = [(self._root, (), self._root.ids)]
        while stack:
            node, above, unshared = stack.pop()
            ids = np.concatenate([unshared, node.ids]) if len(unshared) else node.ids
            segments = above
            if len(ids) or not above:
                segments = (*above, Segment(ids))
            for number, last_token in node.last_tokens.items():
                paths[number] = PromptPath(segments, last_token)
            is_shared = len(ids) >= self._least_shared and len(above) < self._most_levels
            for child in reversed(node.children.values()):
                if is_shared:
                    stack.append((child, segments, ids[:0]))
                else:
                    stack.append((child, above, ids))
        return paths

    def _split(self, node: _Node, ids: Ids) -> _Node:
        """Return a node for the tokens that `node` shares with `ids`: `node` itself, or a new parent of it."""
        shared = common_length(node.ids, ids)
        if shared == len(node.ids):
            return node
        parent = _Node(node.ids[:shared])
        node.ids = node.ids[shared:]
        parent.children[self._key(node.ids)] = node
        return parent

    def _key(self, ids: Ids) -> bytes:
        return ids[: self._least_shared].tobytes()
