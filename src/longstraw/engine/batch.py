"""Several prompts as one tree of spans. A span is read when it is first needed, and swept after its last prompt."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from longstraw.context import RunContext
from longstraw.engine.decode.sample import Response, Start, sample
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.prefixes import Path, Run
from longstraw.engine.replay import Replay, replay
from longstraw.engine.span import Span
from longstraw.engine.sweep_sampling import SweepSampling
from longstraw.engine.verify.admission import attach
from longstraw.specs.passes import Pass
from longstraw.specs.placement import TierBudget
from longstraw.specs.sizes import QUESTION_TOKENS

_MOST_OFFLOADED = 64  # prompts at once. Each may have a file and a thread.


class Prompts:
    """For one version of the weights. Close it when done."""

    def __init__(
        self, context: RunContext, paths: Mapping[int, Path], step: int | None = None, keeps_gradient: bool = True
    ) -> None:
        """`step` is the one that they are read for. Without it they only answer, and are attended to in full."""
        self._context, self._paths, self._step = context, paths, step
        self._config, self._sizes, self._model = (
            context.config,
            context.sizes,
            attach(context.model, context.world.cp_group),
        )
        self._keeps_gradient = keeps_gradient and step is not None and self._config.gradient != "detached"
        self._users = Counter(run for path in paths.values() for run in path.runs)
        self._open: dict[Run, Span] = {}

    def waves(self, responses: int) -> Iterator[list[int]]:
        """All prompts, in sets that can be open at once and sample so many responses each as one batch."""
        wave: list[int] = []
        runs: set[Run] = set()
        for number, path in self._paths.items():
            has_rows = (len(wave) + 1) * responses <= self._sizes.sample_batch_size
            if wave and not (has_rows and self._has_room(len(wave), runs, path)):
                yield wave
                wave, runs = [], set()
            wave.append(number)
            runs.update(path.runs)
        if wave:
            yield wave

    def sample(self, keys: Mapping[int, Sequence[int]], greedy: bool = False) -> dict[int, list[Response]]:
        """A response for each noise key, by the prompt's number."""
        starts = [Start(self._span(n), self._paths[n].head, key) for n, own in keys.items() for key in own]
        sampling = self._context.sampling(greedy)
        with self._context.monitor.phase("sample", len(starts) * sampling.max_new_tokens) as progress:
            shortcuts = (self._sizes.merge_lora, self._config.cuda_graphs and self._sizes.on_gpu)
            responses = iter(sample(starts, sampling, self._sizes.sample_batch_size, progress, *shortcuts))
        found = {number: [next(responses) for _ in own] for number, own in keys.items()}
        for number, own in found.items():
            self._context.count_responses(self._span(number), own)
        return found

    def state_bytes(self, number: int) -> int:
        """Reads the prompt, unless it is open."""
        return self._span(number).state_bytes

    def replay(self, number: int, responses: Sequence[Response]) -> Replay:
        span, ids = self._span(number), [torch.tensor(response.ids) for response in responses]
        span.storage = replace(span.storage, budget=self._room)  # for a response that is read as a span
        self._context.count_responses(span, responses, torch.is_grad_enabled())
        return replay(span, self._paths[number].head, ids, self._config.temperature, self._sizes.replay_tokens)

    def finish(self, number: int) -> None:
        """Sweep and close every span that no other prompt is still to use."""
        for run in reversed(self._paths[number].runs):
            self._users[run] -= 1
            if not self._users[run] and run in self._open:
                self._sweep(self._open[run], number)
                self._open.pop(run).close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    @property
    def _room(self) -> TierBudget:
        return self._sizes.tier_budget.remaining_after(
            *(span.placement.bytes_with_gradient for span in self._open.values())
        )

    def _has_room(self, prompts: int, runs: set[Run], path: Path) -> bool:
        """A question may join wherever its state will lie. A longer prompt joins only if all fit on the device."""
        is_question = sum(len(run.ids) for run in path.runs if run not in runs) <= QUESTION_TOKENS
        shapes = (self._context.shape(self._model, len(run.ids), self._keeps_gradient) for run in {*runs, *path.runs})
        size = sum(shape.bytes_with_gradient() for shape in shapes)
        if self._sizes.tier_budget.fits_on_device(size):
            return is_question or size <= self._sizes.open_bytes
        return is_question and prompts < _MOST_OFFLOADED

    def _span(self, number: int) -> Span:
        span = None
        for run in self._paths[number].runs:
            span = self._open.get(run) or self._read(run, span)
        assert span is not None
        return span

    def _read(self, run: Run, parent: Span | None) -> Span:
        visible_tokens = None if self._step is None else self._config.sparse_sampling_tokens
        kept_tokens = self._sizes.kept_tokens - sum(span.kept_tokens for span in self._open.values())
        span = self._context.span(self._model, run.ids, self._keeps_gradient, parent, self._room, visible_tokens)
        self._open[run] = span
        with self._context.monitor.phase("read", len(run.ids)) as progress:
            span.read(progress, kept_tokens=kept_tokens)
        self._context.tokens["read"] += len(run.ids)
        self._context.tokens["kept"] += span.kept_tokens
        self._context.passes.append(Pass(range(span.start, span.stop), 1))
        return span

    def _sweep(self, span: Span, number: int) -> None:
        if not span.needs_sweep:
            return
        self._model.require_same_weights()
        seed = noise_key(self._config.seed, self._step or 0, number, span.start, span.stop)
        sweep_sampling = SweepSampling(self._config.sweep_share, seed) if self._config.gradient == "sampled" else None
        with self._context.monitor.phase("sweep", len(span.ids)) as progress:
            swept = span.sweep(progress, sweep_sampling=sweep_sampling)
        self._context.tokens["swept"] += swept
        self._context.passes.append(Pass(range(span.start, span.stop), 0, swept / len(span.ids)))
