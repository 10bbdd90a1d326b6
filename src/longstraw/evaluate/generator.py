"""Answering prompts inside the memory budget."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain

from longstraw.agents.runner import EpisodeRunner
from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.data.examples import Example, Examples
from longstraw.data.order import by_document
from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.prefixes import PrefixTrie, PromptPath
from longstraw.engine.prompt import sample_together
from longstraw.objectives.interface import Objective
from longstraw.rollouts.episodes import run_episodes, serve
from longstraw.rollouts.prompt_specs import PromptSpec, PromptSpecs, broadcast_specs, local_paths

# No further document joins a batch once it has this many tokens for each data-parallel rank.
_TOKENS_AT_ONCE = 2**17


@dataclass(frozen=True)
class Answer:
    """The responses to one row."""

    row_index: int
    prompt_tokens: int
    prompt_end: str
    responses: list[Trajectory]
    number: int  # in its batch
    example: Example | None  # kept only for episodes


@dataclass(frozen=True)
class Generator:
    context: RunContext
    guard: Guard
    objective: Objective | None = None  # the one in training, which frees what it holds if memory runs out
    runner: EpisodeRunner | None = None  # on rank 0, if the responses are episodes

    def answers(self, examples: Examples, count: int, greedy: bool) -> Iterator[list[Answer]]:
        """Yield `count` responses to each example, in batches. A document is read once for all of its rows.

        The draws depend on the seed and the row alone, so that two models are compared on the same noise.
        """
        trie = self.context.prefix_trie()
        waiting: list[Answer] = []
        for questions in by_document(range(len(examples)), examples.documents().tolist()):
            for index in questions:
                example = examples[index]
                trie.add(example.prompt_ids)
                kept = example if self.runner else None
                waiting.append(
                    Answer(example.row.index, len(example.prompt_ids), example.prompt_end, [], len(waiting), kept)
                )
                if self._is_full(trie, len(example.prompt_ids), ends_document=index == questions[-1]):
                    yield self._answer_all(trie, waiting, count, greedy)
                    trie = self.context.prefix_trie()
                    waiting = []
        if waiting:
            yield self._answer_all(trie, waiting, count, greedy)

    def answer(self, count: int, greedy: bool, specs: PromptSpecs | None = None) -> dict[int, list[Trajectory]]:
        """Answer one batch of prompts. All ranks call it, and rank 0 has the `specs`."""
        world = self.context.world
        local: dict[int, list[Trajectory]] = {}
        with world.command("answer", count, greedy):
            specs = broadcast_specs(specs or {}, world)
            self.guard.retry_on_oom(self.context, lambda: self._fill(local, specs, count, greedy), self._release)
            records = []
            for number, responses in local.items():
                records.append([number, [response.as_record() for response in responses]])
            records_by_rank = world.all_gather_replicas(records)

        answered = {}
        for number, responses in chain.from_iterable(records_by_rank):
            answered[number] = [Trajectory.from_record(record) for record in responses]
        return answered

    def _is_full(self, trie: PrefixTrie, prompt_tokens: int, ends_document: bool) -> bool:
        """Return whether the batch should be answered now, after adding a prompt of `prompt_tokens`."""
        dp_size = self.context.world.layout.dp_size
        most_tokens = _TOKENS_AT_ONCE * dp_size
        if not ends_document:  # the rows of one document may share no prefix
            return trie.tokens >= 2 * dp_size * prompt_tokens + most_tokens
        sizes = self.context.sizes
        has_rows = trie.prompts >= max(sizes.sample_batch_size, sizes.open_prompts) * dp_size
        return has_rows or trie.tokens >= max(most_tokens, (dp_size - 1) * prompt_tokens)

    def _answer_all(self, trie: PrefixTrie, answers: list[Answer], count: int, greedy: bool) -> list[Answer]:
        specs = {number: PromptSpec(path, answers[number].row_index) for number, path in trie.paths().items()}
        if self.runner:
            self.runner.begin(0, {each.number: each.example for each in answers if each.example}, count)
        for number, responses in self.answer(count, greedy, specs).items():
            answers[number].responses.extend(responses)
        return answers

    def _fill(self, answered: dict[int, list[Trajectory]], specs: PromptSpecs, count: int, greedy: bool) -> None:
        """Add this rank's responses to `answered`. Those from before memory ran out are kept."""
        context = self.context
        paths = {number: path for number, path in local_paths(specs, context.world).items() if number not in answered}
        if context.config.runs_episodes:
            self._fill_with_episodes(answered, paths, count, greedy)
            return
        with closing(context.inference_batch(paths)) as batch:
            for wave in batch.waves(count):
                requests = []
                for number, prompt in batch.read(wave).items():
                    keys = [noise_key(context.config.seed, 0, specs[number].row, index) for index in range(count)]
                    requests.append((prompt, keys))
                sampled = sample_together(requests, context.sampling(greedy), context.sizes.sample_batch_size)
                for number, responses in zip(wave, sampled, strict=True):
                    answered[number] = responses
                    batch.discard(number)

    def _fill_with_episodes(
        self, answered: dict[int, list[Trajectory]], paths: dict[int, PromptPath], count: int, greedy: bool
    ) -> None:
        with closing(self.context.episode_batch(paths, trains=False)) as batch:
            for wave in batch.waves(count):
                answered |= run_episodes(self.context, self.runner, batch, dict.fromkeys(wave, range(count)), greedy)
                batch.index.close_all_but(batch.spans_for_later(wave[-1], answered[wave[-1]]))
        self.context.world.finish_calls_on_rank0(partial(serve, self.runner))

    def _release(self) -> None:
        if self.objective:
            self.objective.release()
