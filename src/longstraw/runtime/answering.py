"""A model that is loaded to answer prompts, inside the memory budget."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Example
from longstraw.engine.admission import attach
from longstraw.engine.sample import Response
from longstraw.engine.sampling import noise_key
from longstraw.errors import UserError
from longstraw.models.devices import bound_kernel_caches, explaining_memory
from longstraw.models.opening import open_model
from longstraw.models.source import ModelSource
from longstraw.objectives.policy import Policy
from longstraw.runtime.fitting import fit_job, memory_warnings, refit, require_room
from longstraw.runtime.guard import Guard
from longstraw.runtime.terminal import Terminal
from longstraw.state.gauges import HOST, peak_bytes


@dataclass(frozen=True)
class Answerer:
    policy: Policy
    guard: Guard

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

    def answer(self, example: Example, count: int, greedy: bool) -> list[Response]:
        """The draws depend on the seed and the row alone, so that two models are compared on the same noise."""
        keys = [noise_key(self.policy.config.seed, 0, example.row.index, i) for i in range(count)]
        return self.guard.redoing(self.policy, partial(self._sample, example, keys, greedy))

    def _sample(self, example: Example, keys: list[int], greedy: bool) -> list[Response]:
        self.policy.usages.clear()
        with self.policy.read_to_answer(example) as prompt:
            return self.policy.sample(prompt, keys, greedy)
