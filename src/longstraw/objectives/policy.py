"""A model with the run's settings: the engine's phases, timed and shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Example
from longstraw.engine.prompt import Prompt, read
from longstraw.engine.sample import Response
from longstraw.engine.sampling import Sampling, end_tokens
from longstraw.objectives.interface import Monitor
from longstraw.state.tier import Usage


@dataclass(frozen=True)
class Policy:
    model: nn.Module
    tokenizer: Any
    config: LongStrawConfig
    monitor: Monitor
    capsule_bytes: int | None = None
    usages: list[Usage] = field(default_factory=list)  # of the prompts read since it was last cleared

    @property
    def chunk_size(self) -> int:
        assert isinstance(self.config.chunk_size, int), "settings are resolved before a policy is made"
        return self.config.chunk_size

    def read(self, example: Example) -> Prompt:
        return self._read("read", self.model, example, self.config.gradient, self.capsule_bytes)

    def read_by_reference(self, model: nn.Module, example: Example) -> Prompt:
        """It is open beside the policy's own prompt, before that has a gradient."""
        return self._read("reference", model, example, "detached", self.capsule_bytes and self.capsule_bytes // 2)

    def _read(self, phase: str, model: nn.Module, example: Example, gradient: Any, room: int | None) -> Prompt:
        config = self.config
        with self.monitor.phase(phase, len(example.prompt_ids) - 1) as progress:
            prompt = read(
                model,
                example.prompt_ids,
                self.chunk_size,
                gradient,
                capsule_ratio=config.capsule_ratio,
                capsule_bytes=room,
                cpu_offload=config.cpu_offload,
                offload_dir=config.offload_dir,
                progress=progress,
            )
        self.usages.append(prompt.usage)
        return prompt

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
            return prompt.decode(sampling, keys, progress)

    def sweep(self, prompt: Prompt, example: Example) -> None:
        if prompt.needs_sweep:
            with self.monitor.phase("sweep", len(example.prompt_ids) - 1) as progress:
                prompt.backward(progress)
