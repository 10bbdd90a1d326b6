"""The spans of the prompts that the server has read. They lie in the tiers, and the least recently used go first."""

from collections.abc import Sequence

from longstraw.context import RunContext
from longstraw.data.tokens import Ids, common_length
from longstraw.engine.episodes.batch import EpisodeBatch
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.span import Span

_MOST_SPANS = 4096  # each prompt is compared with many of them


class PrefixCache:
    """Holds at most `most_tokens`, or one prompt if that is longer."""

    def __init__(self, context: RunContext, most_tokens: int) -> None:
        self._context = context
        self._most_tokens = most_tokens
        self._batch: EpisodeBatch | None = None
        self._recent: dict[Span, None] = {}  # the least recently used first

    @property
    def index(self) -> SpanIndex:
        """The spans of the context's present weights."""
        self._batch = self._batch or self._context.episode_batch({}, trains=False)
        return self._batch.index

    def count_fitting(self, prompts: Sequence[Ids], may_evict: bool) -> int:
        """Return how many of the first prompts there is room for."""
        if may_evict:
            return max(1, _count_within(self._most_tokens, _new_tokens(prompts, [0] * len(prompts))))
        room = self._most_tokens - self._tokens if len(self.index.spans) < _MOST_SPANS else -1
        return _count_within(room, self._unread_tokens(prompts))

    def lacks_room_for(self, prompts: Sequence[Ids]) -> bool:
        return self.count_fitting(prompts, may_evict=False) < len(prompts)

    def evict_for(self, prompts: Sequence[Ids]) -> None:
        """Make room for these prompts, keeping what they begin with. No sampler may be open."""
        index = self.index
        kept = {span for prompt in prompts for span in index.prefix_of(prompt[:-1]).lineage}
        room = self._most_tokens - sum(self._unread_tokens(prompts)) - sum(len(span.ids) for span in kept)
        for span in reversed(self._recent):
            added = set(span.lineage) - kept
            room -= sum(len(each.ids) for each in added)
            if room < 0 or len(kept) + len(added) > _MOST_SPANS // 2:
                break
            kept |= added
        index.close_all_but(kept)
        self._recent = {span: None for span in self._recent if span in kept}

    def note_used(self, prompts: Sequence[Ids]) -> None:
        for prompt in prompts:
            span, _ = self.index.deepest(self.index.match(prompt[:-1]))
            self._recent.pop(span, None)
            self._recent[span] = None

    def clear(self) -> None:
        batch, self._batch, self._recent = self._batch, None, {}
        if batch:
            batch.close()

    @property
    def _tokens(self) -> int:
        return sum(len(span.ids) for span in self.index.spans)

    def _unread_tokens(self, prompts: Sequence[Ids]) -> list[int]:
        return _new_tokens(prompts, [self.index.deepest(self.index.match(prompt[:-1]))[1] for prompt in prompts])


def _new_tokens(prompts: Sequence[Ids], cached: Sequence[int]) -> list[int]:
    """Return how many tokens each prompt adds to its cached ones, and to those of the prompt before it."""
    counts = []
    for number, prompt in enumerate(prompts):
        shared = common_length(prompts[number - 1], prompt) if number else 0
        counts.append(max(0, len(prompt) - 1 - max(shared, cached[number])))
    return counts


def _count_within(room: int, sizes: Sequence[int]) -> int:
    for count, size in enumerate(sizes):
        room -= size
        if room < 0:
            return count
    return len(sizes)
