"""The objective of on-policy distillation. `Distill.step` is the algorithm."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.teacher_prompts import as_teacher_sees, has_teacher_prompt
from longstraw.data.trajectory import Trajectory
from longstraw.engine.batch import PromptBatch
from longstraw.engine.decode.sampling import noise_key
from longstraw.engine.prompt import Prompt, replay_through, sample_together
from longstraw.engine.replay import plan_blocks
from longstraw.objectives.distill.teacher import TeacherBatch
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.interface import MeanLoss, StepResult, Sums
from longstraw.records.journal import RunJournal
from longstraw.rollouts.prompt_specs import PromptSpec, PromptSpecs, broadcast_specs, local_paths

Line = dict[str, Any]  # about one response


class Distill(MeanLoss):
    """A response's noise depends only on the seed, the step and its row, so a step needs no journal."""

    phases = ("read", "sample", "reference", "replay", "sweep")

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        super().__init__(context, inputs)
        name = self.config.teacher_model_name
        self._teacher = context.second_model(name) if name else context.model
        self._tokens_seen = 0

    def step(
        self, batch: PromptBatch, teacher: TeacherBatch, keys: Mapping[int, list[int]], weight: float
    ) -> list[Line]:
        """Backpropagate `weight` times the summed divergence, if gradients are on. `keys` seed the responses."""
        context, lines = self.context, []
        for wave in batch.waves(self.config.num_generations):
            # The student reads the prompts, and samples from their state.
            prompts = batch.read(wave)
            requests = [(prompt, keys[number]) for number, prompt in prompts.items()]
            sampled = sample_together(requests, context.sampling(), context.sizes.sample_batch_size)
            for (number, prompt), responses in zip(prompts.items(), sampled, strict=True):
                # The teacher reads its prompt and the responses, and the student replays them against that.
                replay = partial(self._replay, number, prompt, responses, teacher, weight)
                lines += context.step_state.once([response.ids for response in responses], replay)
                teacher.finish(number)
                batch.sweep(number)
        return lines

    def backward(self, step: int, examples: Sequence[Example], loss_scale: float) -> StepResult:
        config = self.config
        # The number of tokens is known only at the end, so the most that there could be stands in for it.
        estimate = config.prompts_per_step * config.num_generations * config.max_completion_length
        lines = self._run(step, examples, loss_scale / estimate)
        self.context.step_state.confirm()
        sums = _sums(lines)
        prompt_tokens = sum(len(example.prompt_ids) for example in examples)
        self._tokens_seen += config.num_generations * prompt_tokens + int(sums["tokens"])
        metrics = self.summary(sums) | {"prompt_tokens": prompt_tokens, "num_tokens": self._tokens_seen}
        metrics["trained_tokens"] = metrics.pop("tokens")
        samples = [self._sample(examples[line["number"]], line) for line in lines] if examples else []
        return StepResult(metrics, samples, gradient_factor=estimate / sums["tokens"])

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example]) -> Sums:
        return _sums(self._run(0, examples, weight=0))

    def summary(self, sums: Sums) -> dict[str, float | None]:
        return {
            "loss": sums["loss"] / sums["tokens"],
            "entropy": sums["entropy"] / sums["tokens"],
            "completions/mean_length": sums["tokens"] / sums["responses"],
            "completions/clipped_ratio": sums["truncated"] / sums["responses"],
            "tokens": sums["tokens"],
        }

    def state(self, step: int) -> dict[str, Any]:
        return {"tokens_seen": self._tokens_seen}

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self._tokens_seen = state["tokens_seen"]

    def _run(self, step: int, examples: Sequence[Example], weight: float) -> list[Line]:
        """Divide the examples among the ranks, and return every rank's lines. Step 0 is any evaluation."""
        context = self.context
        specs = self._specs(examples)
        teacher_specs = specs
        if self.world.world_group.broadcast_json(any(has_teacher_prompt(example.row) for example in examples)):
            teacher_specs = self._specs([example.with_row(as_teacher_sees(example.row)) for example in examples])
        paths = local_paths(specs, self.world)
        keys = {}
        for number in paths:
            indices = range(self.config.num_generations)
            keys[number] = [noise_key(self.config.seed, step, specs[number].key, index) for index in indices]
        with (
            closing(context.training_batch(paths, step, keeps_gradient=torch.is_grad_enabled())) as batch,
            closing(TeacherBatch(context, self._teacher, {n: teacher_specs[n].path for n in paths})) as teacher,
        ):
            own_lines = self.step(batch, teacher, keys, weight)
        lines = [line for own in self.world.all_gather_replicas(own_lines) for line in own]
        return sorted(lines, key=lambda line: (line["number"], line["index"]))

    def _specs(self, examples: Sequence[Example]) -> PromptSpecs:
        paths = self.context.prefix_trie(example.prompt_ids for example in examples).paths()
        specs = {}
        for number, path in paths.items():
            specs[number] = PromptSpec(path, examples[number].row.index, key=examples[number].key)
        return broadcast_specs(specs, self.world)

    def _replay(
        self, number: int, prompt: Prompt, responses: Sequence[Trajectory], teacher: TeacherBatch, weight: float
    ) -> list[Line]:
        sizes = self.context.sizes
        lengths = [len(response.ids) for response in responses]
        blocks = plan_blocks(lengths, sizes.replay_tokens, sizes.replay_batch_size)
        block_ids = [[torch.tensor(responses[index].ids) for index in block] for block in blocks]
        heads = teacher.divergences(number, block_ids)
        lines = []
        with self.context.monitor.phase("replay", sum(lengths)) as progress:
            for block, ids, head in zip(blocks, block_ids, heads, strict=True):
                sums = replay_through(head, prompt, ids).sum(1)
                if sums.requires_grad:
                    (sums[:, 0].sum() * weight).backward()
                for index, (loss, entropy) in zip(block, sums.tolist(), strict=True):
                    drawn = {"ids": responses[index].ids, "truncated": responses[index].truncated}
                    lines.append({"number": number, "index": index, "loss": loss, "entropy": entropy, **drawn})
                progress(sum(map(len, ids)))
        return lines

    def _sample(self, example: Example, line: Line) -> dict[str, Any]:
        text = self.context.tokenizer.decode(line["ids"], skip_special_tokens=True)
        sample = {"row": example.row.index, "completion": text, "completion_ids": line["ids"]}
        return sample | {"reward": None, "advantage": None}


def _sums(lines: Sequence[Line]) -> Sums:
    sums = Counter[str](responses=len(lines))
    for line in lines:
        sums.update({name: line[name] for name in ("loss", "entropy", "truncated")}, tokens=len(line["ids"]))
    return sums
