"""A model that is loaded to answer prompts, inside the memory budget."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Examples
from longstraw.data.order import by_document
from longstraw.data.prefixes import PrefixTree
from longstraw.engine.admission import attach
from longstraw.engine.sample import Response
from longstraw.engine.sampling import noise_key
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.models.opening import open_model
from longstraw.models.source import ModelSource
from longstraw.objectives.policy import Policy
from longstraw.objectives.prompts import Prompts
from longstraw.runtime.fitting import fit_job, memory_warnings, refit, require_room
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.state.gauges import HOST, peak_bytes

_TOKENS_AT_ONCE = 2**17  # past this, no further document waits to be answered with those before it


@dataclass(frozen=True)
class Answer:
    row_index: int
    prompt_tokens: int
    opens_thought: bool
    responses: list[Response]


@dataclass(frozen=True)
class Answerer:
    policy: Policy
    guard: Guard
    release: Callable[[], None] = lambda: None  # gives back what training holds, if memory runs out

    @classmethod
    def load(
        cls, config: LongStrawConfig, source: ModelSource, tokenizer: Any, longest_prompt: int, terminal: Terminal
    ) -> Self:
        bound_kernel_caches()
        earlier_peak, fit = peak_bytes(HOST), fit_job(config, source, None, longest_prompt, trains=False)
        require_room(fit)
        for warning in memory_warnings(fit):
            terminal.warn(warning)
        with explaining_memory("Set quantization to nf4."):
            model = open_model(config, source, terminal.say).requires_grad_(False)
            fit = refit(fit, attach(model).plan)
        terminal.device = model.device
        guard = Guard(terminal, fit, model.device, earlier_peak)
        return cls(Policy(model, tokenizer, config, guard, fit.sizes), guard)

    def require_finite(self) -> None:
        for name, weight in self.policy.model.named_parameters():
            if weight.is_floating_point() and weight.numel() and not all(end.isfinite() for end in weight.aminmax()):
                raise UserError(f"Its weight {name} is not finite: training had diverged.")

    def answers(self, examples: Examples, count: int, greedy: bool) -> Iterator[Answer]:
        """Document by document, each read once. Short prompts decode together.

        The draws depend on the seed and the row alone, so that two models are compared on the same noise.
        """
        tree, waiting = self.policy.prefix_tree(), []
        for questions in by_document(range(len(examples)), examples.documents().tolist()):
            for place in questions:
                example = examples[place]
                tree.add(example.prompt_ids)
                waiting.append(Answer(example.row.index, len(example.prompt_ids), example.opens_thought, []))
                if place == questions[-1]:
                    is_full = tree.prompts >= self.policy.sizes.sample_batch_size or tree.tokens >= _TOKENS_AT_ONCE
                else:  # rows of one document may share no prefix
                    is_full = tree.tokens >= 2 * len(example.prompt_ids) + _TOKENS_AT_ONCE
                if is_full:
                    yield from self._answer_all(tree, waiting, count, greedy)
                    tree, waiting = self.policy.prefix_tree(), []
        if waiting:
            yield from self._answer_all(tree, waiting, count, greedy)

    def _answer_all(self, tree: PrefixTree, answers: list[Answer], count: int, greedy: bool) -> list[Answer]:
        seed, paths = self.policy.config.seed, tree.paths()

        def work() -> None:
            left = {number: path for number, path in paths.items() if not answers[number].responses}
            with closing(Prompts(self.policy, left)) as prompts:
                for wave in prompts.waves(count):
                    keys = {n: [noise_key(seed, 0, answers[n].row_index, i) for i in range(count)] for n in wave}
                    for number, responses in prompts.sample(keys, greedy).items():
                        answers[number].responses.extend(responses)
                        prompts.finish(number)

        self.guard.redoing(self.policy, work, self.release)
        return answers
