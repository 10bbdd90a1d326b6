"""The open spans of a tree, found by their tokens."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from longstraw.data.tokens import Ids, common_length
from longstraw.engine.prefixes import PrefixTrie, Segment
from longstraw.engine.span import Span
from longstraw.engine.tree import PromptTree
from longstraw.snapshots.record import Part, Record, in_folder

Matches = dict[Span, int]  # for each span that some tokens reach, the position at which they leave it


class SpanIndex:
    """Holds a tree's spans. Fewer than `least_shared` tokens in common are not worth a cut or a span of their own."""

    def __init__(self, tree: PromptTree, keeps_gradient: bool, least_shared: int, kept_tokens: int = 0) -> None:
        self.tree = tree
        self.keeps_gradient = keeps_gradient
        self.least_shared = least_shared
        self._kept_tokens = kept_tokens
        self.root = tree.read(torch.empty(0, dtype=torch.int32), keeps_gradient=keeps_gradient)
        self._children: dict[Span, list[Span]] = {self.root: []}
        self._cuts: dict[tuple[Span, int], Span] = {}
        self._saved_ids = WeakKeyDictionary[Span, Part]()
        self.is_restored = False  # the present wave had begun by the time of the step's snapshot

    @property
    def spans(self) -> list[Span]:
        return list(self._children)

    def match(self, ids: Ids) -> Matches:
        """Return how far `ids`, which begin at position 0, agree with each span that they reach."""
        matches = {}
        waiting = [self.root]
        for span in waiting:  # it grows
            matches[span] = span.start + common_length(span.ids.numpy(), ids[span.start :])
            waiting += [child for child in self._children[span] if child.start <= matches[span]]
        return matches

    def deepest(self, matches: Matches) -> tuple[Span, int]:
        """Return the latest position from which other tokens could go on, after the span that it lies in."""
        best = (self.root, 0)
        for span, position in matches.items():
            position = span.last_cut_before(position)
            is_worth_it = position == span.stop or position - span.start >= self.least_shared
            if is_worth_it and position > best[1]:
                best = (span, position)
        return best

    def cut(self, span: Span, position: int) -> Span:
        """Return a span that ends at `position` of this one."""
        if position == span.stop:
            return span
        if (span, position) not in self._cuts:
            self._cuts[span, position] = self.add(self.tree.cut(span, position))
        return self._cuts[span, position]

    def prefix_of(self, ids: Ids) -> Span:
        """Return the span that holds the longest usable prefix of `ids`."""
        return self.cut(*self.deepest(self.match(ids)))

    def add(self, span: Span) -> Span:
        assert span.parent is not None
        self._children[span.parent].append(span)
        self._children[span] = []
        return span

    def read(self, ids: Ids, parent: Span, kept_tokens: int = 0) -> Span:
        """Read the tokens that follow `parent` as a new span."""
        own = torch.from_numpy(ids.copy())  # a view would keep the whole history in memory
        return self.add(self.tree.read(own, parent, keeps_gradient=self.keeps_gradient, kept_tokens=kept_tokens))

    def read_openings(self, prompts: Sequence[Ids]) -> None:
        """Read what the tree lacks of episodes' first prompts, but for their last tokens and for any short rest."""
        tries: dict[Span, PrefixTrie] = {}
        for prompt in prompts:
            parent = self.prefix_of(prompt[:-1])
            tries.setdefault(parent, PrefixTrie(self.least_shared)).add(prompt[parent.stop :])
        for parent, trie in tries.items():
            spans: dict[Segment, Span] = {}
            for path in trie.paths().values():
                span = parent
                for segment in path.segments:
                    if span is not self.root and len(segment.ids) < self.least_shared:
                        break
                    if segment not in spans:
                        spans[segment] = self.read(segment.ids, span, self._kept_tokens - self.tree.kept_tokens)
                    span = spans[segment]

    def leaves_first(self) -> Iterator[Span]:
        """Yield each span after all of its descendants, finishing one subtree before the next."""
        order = []
        waiting = [self.root]
        while waiting:
            order.append(waiting.pop())
            waiting += self._children[order[-1]]
        return reversed(order)

    def close_all_but(self, kept: Iterable[Span], before_closing: Callable[[Span, bool], None] | None = None) -> None:
        """Close the other spans, leaves first. `before_closing` gets every span, and whether it is to stay open."""
        staying = {self.root, *kept}
        for span in self.leaves_first():
            if before_closing:
                before_closing(span, span in staying)
            if span not in staying:
                assert span.parent is not None
                span.close()
                del self._children[span]
                self._children[span.parent].remove(span)
        self._cuts = {place: cut for place, cut in self._cuts.items() if not cut.is_closed}

    @contextmanager
    def wave(self, *content: Any) -> Iterator[None]:
        """Mark one wave's work on the tree. A snapshot has all spans of the wave that it was taken in, and no others.

        Which spans episodes make depends on their timing, so a resumed step cannot find its spans one by one.
        """
        state, counts = self.tree.step_state, self.tree.counts.tokens
        key = state.key("episodes", self.tree.settings.read_phase, content)
        before = counts.copy()
        record = state.recall(key)
        self.is_restored = record is not None
        if record:
            self._restore(record)
        state.keep(key, partial(self._as_record, before))
        for span in self.spans:
            self.tree.require_pages(span)
        yield
        state.keep(key, Record({"spans": [], "tokens": counts - before}))

    def _as_record(self, counts_before: Counter[str]) -> Record:
        spans = self.tree.open_spans()  # with one that is being read
        numbers = {span: number for number, span in enumerate(spans)}
        tokens = self.tree.counts.tokens - counts_before
        facts = []
        parts: dict[str, Part] = {}
        for span in spans[1:]:
            assert span.parent is not None
            record = span.as_record()
            facts.append([numbers[span.parent], span.start, record.facts, record.has_gradient])
            ids = self._saved_ids.setdefault(span, Part.of(span.ids))
            parts |= in_folder(str(numbers[span]), {"ids": ids, **record.parts})
            if span not in self._children:
                tokens[self.tree.settings.read_phase] += span.read_stop - span.start
        has_gradient = any(span.store.has_gradient for span in spans)
        return Record({"spans": facts, "tokens": tokens}, parts, has_gradient)

    def _restore(self, record: Record) -> None:
        parts_by_span: dict[int, dict[str, Part]] = defaultdict(dict)
        for name, part in record.parts.items():
            number, _, rest = name.partition("/")
            parts_by_span[int(number)][rest] = part
        spans = [self.root]
        for parent_number, start, facts, has_gradient in record.facts["spans"]:
            parent, parts = spans[parent_number], parts_by_span[len(spans)]
            (ids,) = parts["ids"].load(torch.device("cpu"))
            span = self.tree.restore(ids, parent, start, self.keeps_gradient, Record(facts, parts, has_gradient))
            spans.append(self.add(span))
            self._saved_ids[span] = parts["ids"]
            if not len(ids):
                self._cuts[parent, start] = span
        tokens = Counter[str](record.facts["tokens"])
        tokens["restored"] = tokens["read"] + tokens["swept"]
        self.tree.counts.tokens.update(tokens)


def tokens_through(span: Span) -> Ids:
    """Return all tokens from position 0 to the end of a span."""
    parts = [piece.span.ids.numpy()[: piece.stop - piece.start] for piece in span.pieces]
    return np.concatenate([np.empty(0, np.int32), *parts])
