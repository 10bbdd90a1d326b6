"""Answering prompts, inside the memory budget."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from longstraw.budget.guard import Guard
from longstraw.context import RunContext
from longstraw.data.examples import Examples
from longstraw.data.order import by_document
from longstraw.engine.batch import Prompts
from longstraw.engine.decode.sample import Response
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.prefixes import PrefixTree
from longstraw.rollouts.prompt_specs import PromptSpec, PromptSpecs, own_paths, told_to_all

_TOKENS_AT_ONCE = 2**17  # past this, no further document waits to be answered with those before it


@dataclass(frozen=True)
class Answer:
    row_index: int
    prompt_tokens: int
    opens_thought: bool
    responses: list[Response]


@dataclass(frozen=True)
class Generator:
    context: RunContext
    guard: Guard
    release: Callable[[], None] = lambda: None  # gives back what training holds, if memory runs out

    def answers(self, examples: Examples, count: int, greedy: bool) -> Iterator[Answer]:
        """Document by document, each read once. Short prompts decode together.

        The draws depend on the seed and the row alone, so that two models are compared on the same noise.
        """
        tree, waiting, teams = self.context.prefix_tree(), [], self.context.world.layout.dp_size
        rows_at_once, tokens_at_once = self.context.sizes.sample_batch_size * teams, _TOKENS_AT_ONCE * teams
        for questions in by_document(range(len(examples)), examples.documents().tolist()):
            for place in questions:
                example = examples[place]
                tree.add(example.prompt_ids)
                waiting.append(Answer(example.row.index, len(example.prompt_ids), example.opens_thought, []))
                if place == questions[-1]:
                    has_tokens = tree.tokens >= max(tokens_at_once, (teams - 1) * len(example.prompt_ids))
                    is_full = tree.prompts >= rows_at_once or has_tokens
                else:  # rows of one document may share no prefix
                    is_full = tree.tokens >= 2 * teams * len(example.prompt_ids) + tokens_at_once
                if is_full:
                    yield from self._answer_all(tree, waiting, count, greedy)
                    tree, waiting = self.context.prefix_tree(), []
        if waiting:
            yield from self._answer_all(tree, waiting, count, greedy)

    def answer(self, count: int, greedy: bool, briefs: PromptSpecs | None = None) -> dict[int, list[Response]]:
        """On all ranks, of which the leader has the `briefs`."""
        context, found = self.context, dict[int, list[Response]]()

        def work() -> None:
            left = {number: path for number, path in own_paths(told, context.world).items() if number not in found}
            with closing(Prompts(context, left)) as prompts:
                for wave in prompts.waves(count):
                    keys = {n: [noise_key(context.config.seed, 0, told[n].row, i) for i in range(count)] for n in wave}
                    for number, responses in prompts.sample(keys, greedy).items():
                        found[number] = responses
                        prompts.finish(number)

        with context.world.command("answer", count, greedy):
            told = told_to_all(briefs or {}, context.world)
            self.guard.retry_on_oom(context, work, self.release)
            teams = context.world.all_gather_replicas([[number, list(map(vars, own))] for number, own in found.items()])
        return {number: [Response(**one) for one in own] for cp_group in teams for number, own in cp_group}

    def _answer_all(self, tree: PrefixTree, answers: list[Answer], count: int, greedy: bool) -> list[Answer]:
        briefs = {number: PromptSpec(path, answers[number].row_index) for number, path in tree.paths().items()}
        for number, responses in self.answer(count, greedy, briefs).items():
            answers[number].responses.extend(responses)
        return answers
