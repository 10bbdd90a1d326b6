"""A batch of prompts in one tree. What they share is read once, and swept after the last prompt that uses it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch

from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.prefixes import PromptPath, Segment, shared_only_within
from longstraw.engine.prompt import Prompt
from longstraw.engine.span import Span
from longstraw.engine.tree import PromptTree
from longstraw.snapshots.record import Record
from longstraw.specs.sizes import QUESTION_TOKENS, Sizes

_MOST_OFFLOADED_PROMPTS = 64  # open at once, as each may have a file and a thread


class PromptBatch:
    """The prompts of one batch in one tree, each known by its number in the batch. Close it when done."""

    def __init__(
        self,
        tree: PromptTree,
        paths: Mapping[int, PromptPath],
        sizes: Sizes,
        keeps_gradient: bool,
        seed: tuple[int, ...] = (),
        skipped: Collection[int] = (),
        lengths: Mapping[int, int] | None = None,
    ) -> None:
        """`seed` chooses the chunks of sampled sweeps. The `skipped` prompts are never read, and change no choice.

        `lengths` are those of the prompts with their longest responses, for a model whose RoPE depends on them.
        """
        self._lengths = lengths or {}
        if lengths and tree.model.rope.thresholds:
            paths = shared_only_within(paths, {number: tree.model.rope.length_for(lengths[number]) for number in paths})
        self._tree = tree
        self._sizes = sizes
        self._keeps_gradient = keeps_gradient
        self._seed = seed
        self._paths = {number: path for number, path in paths.items() if number not in skipped}
        self._spans: dict[Segment, Span] = {}  # those that are open
        self._unfinished_users: Counter[Segment] = Counter()
        self._last_user: dict[Segment, int] = {}
        for number, path in paths.items():
            self._last_user.update(dict.fromkeys(path.segments, number))
            if number not in skipped:
                self._unfinished_users.update(path.segments)

    def waves(self, samples_per_prompt: int) -> Iterator[list[int]]:
        """Yield all prompts' numbers, in waves that fit in memory together and whose responses share one queue.

        Those that a snapshot has begun stay as they were, whatever the sizes are now.
        """
        state = self._tree.step_state
        key = state.key("waves", list(self._paths), self._keeps_gradient)
        record = state.recall(key)
        begun: list[list[int]] = record.facts if record else []
        yield from begun
        for wave in self._new_waves(list(self._paths)[sum(map(len, begun)) :], samples_per_prompt):
            begun = [*begun, wave]
            state.keep(key, Record(begun))
            yield wave

    def read(self, wave: Iterable[int]) -> dict[int, Prompt]:
        """Read the parts of these prompts that are not open yet, and return the prompts."""
        prompts = {}
        for number in wave:
            path = self._paths[number]
            span = None
            for segment in path.segments:
                if segment not in self._spans:
                    self._spans[segment] = self._read_segment(segment, span, self._lengths.get(number))
                span = self._spans[segment]
            assert span is not None
            prompts[number] = Prompt(self._tree, span, path.last_token)
        return prompts

    def sweep(self, number: int) -> None:
        """Finish this prompt: sweep and close each of its spans that no later prompt uses."""
        for segment, span in self._finish(number):
            self._tree.sweep(span, noise_key(*self._seed, self._last_user[segment], span.start, span.stop))
            span.close()

    def discard(self, number: int) -> None:
        """Finish a prompt that was only sampled from: close each of its spans that no later prompt uses."""
        for _, span in self._finish(number):
            span.close()

    def close(self) -> None:
        self._tree.close()
        self._spans.clear()

    def _new_waves(self, numbers: Iterable[int], samples_per_prompt: int) -> Iterator[list[int]]:
        """Where nothing is to be sampled, each prompt is a wave, which leaves it the most memory."""
        most_prompts = 1
        if samples_per_prompt:
            most_prompts = max(self._sizes.open_prompts, self._sizes.sample_batch_size // samples_per_prompt)
        wave: list[int] = []
        for number in numbers:
            if wave and not (len(wave) < most_prompts and self._can_join(wave, number)):
                yield wave
                wave = []
            wave.append(number)
        if wave:
            yield wave

    def _read_segment(self, segment: Segment, parent: Span | None, sequence_length: int | None) -> Span:
        kept_tokens = self._sizes.kept_tokens - self._tree.kept_tokens
        ids = torch.from_numpy(segment.ids)
        return self._tree.read(
            ids, parent, keeps_gradient=self._keeps_gradient, kept_tokens=kept_tokens, sequence_length=sequence_length
        )

    def _finish(self, number: int) -> Iterator[tuple[Segment, Span]]:
        """Yield the open spans of which this prompt was the last user, children first."""
        for segment in reversed(self._paths[number].segments):
            self._unfinished_users[segment] -= 1
            if not self._unfinished_users[segment] and segment in self._spans:
                yield segment, self._spans[segment]
                del self._spans[segment]

    def _can_join(self, wave: list[int], number: int) -> bool:
        """Return whether a prompt can be added to a wave.

        A short question on an open document can, wherever its state will lie. A longer prompt can only if the whole
        wave is then within its planned size, at which all of its pages are on the device while it samples.
        """
        in_wave: set[Segment] = set()
        for member in wave:
            in_wave.update(self._paths[member].segments)
        added = set(self._paths[number].segments) - in_wave
        is_question = sum(len(segment.ids) for segment in added) <= QUESTION_TOKENS

        wave_bytes = 0
        for segment in in_wave | added:
            wave_bytes += self._tree.state_shape(len(segment.ids), self._keeps_gradient).state_bytes()
        sizes = self._sizes
        if sizes.tier_budget.fits_on_device(wave_bytes):
            return is_question or wave_bytes <= sizes.open_bytes
        is_planned = sizes.open_prompts > 1 and wave_bytes <= sizes.open_bytes
        return (is_question or is_planned) and len(wave) < _MOST_OFFLOADED_PROMPTS
