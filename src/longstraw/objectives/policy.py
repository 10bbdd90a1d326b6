"""A model with the run's settings: the engine's phases, timed and shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Example
from longstraw.engine.admission import attach
from longstraw.engine.prompt import Prompt, read_into
from longstraw.engine.sample import Response
from longstraw.engine.sampling import Sampling, end_tokens
from longstraw.objectives.interface import Monitor
from longstraw.plan.placement import Room
from longstraw.plan.sizes import Sizes
from longstraw.state.tier import Usage
from longstraw.state.tiers import Storage


@dataclass
class Policy:
    model: nn.Module
    tokenizer: Any
    config: LongStrawConfig
    monitor: Monitor
    sizes: Sizes  # they shrink if memory runs out
    usages: list[Usage] = field(default_factory=list)  # of the prompts read since it was last cleared

    def read(self, example: Example) -> Prompt:
        return self._read("read", self.model, example, self.config.gradient == "exact", self.sizes.room)

    def read_to_answer(self, example: Example) -> Prompt:
        return self._read("read", self.model, example, False, self.sizes.room)

    def read_by_reference(self, model: nn.Module, example: Example, beside: Prompt) -> Prompt:
        """It is open beside the policy's own prompt, and closed before that has a gradient."""
        return self._read("reference", model, example, False, self.sizes.room.less(beside.usage.held_bytes))

    def _read(self, phase: str, model: nn.Module, example: Example, exact: bool, room: Room) -> Prompt:
        storage, sizes, ids = Storage(room, self.config.offload_dir), self.sizes, example.prompt_ids
        self.usages.append(storage.usage)
        with self.monitor.phase(phase, len(ids) - 1) as progress:
            return read_into(storage, attach(model), ids, sizes.chunk_size, sizes.page_size, exact, progress)

    def sample(self, prompt: Prompt, keys: Sequence[int], greedy: bool = False) -> list[Response]:
        config = self.config
        sampling = Sampling(
            max_new_tokens=config.max_completion_length,
            min_new_tokens=config.min_completion_length,
            temperature=0.0 if greedy else config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            min_p=config.min_p,
            end_tokens=end_tokens(self.model, self.tokenizer),
            stop_strings=tuple(config.stop_strings or ()),
            tokenizer=self.tokenizer,
        )
        with self.monitor.phase("sample", len(keys) * sampling.max_new_tokens) as progress:
            return prompt.decode(sampling, keys, progress, self.sizes.sample_batch_size)

    def sweep(self, prompt: Prompt, example: Example) -> None:
        if prompt.needs_sweep:
            with self.monitor.phase("sweep", len(example.prompt_ids) - 1) as progress:
                prompt.backward(progress)
