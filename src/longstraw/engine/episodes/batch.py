"""A batch of rows whose episodes share one tree, which they fill and empty a wave at a time."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from longstraw.data.trajectory import Trajectory
from longstraw.engine.batch import PromptBatch
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.span import Span
from longstraw.engine.tree import PromptTree
from longstraw.errors import UserError
from longstraw.specs.sizes import LEAST_SHARED_TOKENS, Sizes


class EpisodeBatch:
    """The rows' `paths` only say what fits in a wave. What is read is what the episodes send. Close it when done."""

    def __init__(self, tree: PromptTree, paths: Mapping[int, PromptPath], sizes: Sizes, trains: bool) -> None:
        model = tree.model
        if not model.decodes_from_tables:
            raise UserError("Episodes need layer kinds that have `decodes_from_tables`, and this model has another.")
        self.trains = trains
        self._tree = tree
        self._paths = paths
        self._following = dict(pairwise(paths))
        # A span keeps recurrent state between its chunks only for a gradient, and a branch needs that state too.
        keeps_gradient = trains or model.is_recurrent
        self._prompts = PromptBatch(tree, paths, sizes, keeps_gradient)
        kept_tokens = sizes.kept_tokens if trains else 0
        self.index = SpanIndex(tree, keeps_gradient, LEAST_SHARED_TOKENS[sizes.on_gpu], kept_tokens)

    @property
    def state_bytes(self) -> int:
        """The size of the open spans' state, on the rank that holds most."""
        return max(self._tree.model.cp_group.all_gather_json(sum(span.store.state_bytes for span in self.index.spans)))

    def waves(self, episodes_per_prompt: int) -> Iterator[list[int]]:
        for wave in self._prompts.waves(episodes_per_prompt):
            with self.index.wave(wave, self.trains):
                yield wave

    def spans_for_later(self, last_number: int, episodes: Sequence[Trajectory]) -> list[Span]:
        """Return the spans to keep after a wave: its last row's first prompt, if the next row has the same document."""
        following = self._following.get(last_number)
        first = next((each.episode.branches for each in episodes if each.episode and any(each.loss_mask)), None)
        if following is None or first is None:
            return []
        if self._paths[following].middle_segment is not self._paths[last_number].middle_segment:
            return []
        return self.index.prefix_of(first.first_prompt[:-1]).lineage

    def close(self) -> None:
        self._tree.close()
