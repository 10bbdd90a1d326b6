"""The teacher, which reads a step's prompts through the engine, and scores the student's responses."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from longstraw.context import RunContext
from longstraw.engine.batch import PromptBatch
from longstraw.engine.divergence import divergence
from longstraw.engine.logprobs import in_blocks
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.prompt import replay_through
from longstraw.engine.replay import Head
from longstraw.engine.verify.admission import attach
from longstraw.models.attach import AttachedModel


class TeacherBatch:
    """The teacher's prompts of one step. What they share is read once. Close it when done."""

    def __init__(self, context: RunContext, model: nn.Module, paths: Mapping[int, PromptPath]) -> None:
        self._context = context
        self._finished: set[int] = set()
        self._model = attach(model, context.world.cp_group)
        budget = context.sizes.reference_tier_budget
        tree = context.prompt_tree(self._model, tier_budget=budget, attention_budget=None, read_phase="reference")
        self._batch = PromptBatch(
            tree, paths, context.sizes, keeps_gradient=False, lengths=context.sampled_lengths(paths)
        )

    @torch.no_grad()
    def divergences(self, number: int, blocks: Sequence[Sequence[Tensor]]) -> list[Head]:
        """Read a prompt and its responses. Return, for each block of them, the head that compares the student's."""
        prompt = self._batch.read([number])[number]
        heads = []
        with self._context.monitor.phase("reference", sum(len(ids) for block in blocks for ids in block)) as progress:
            for block in blocks:
                hidden = replay_through(lambda model, hidden, places: hidden, prompt, block)
                heads.append(self._head(hidden.flatten(0, 1)))
                progress(sum(map(len, block)))
        self.finish(number)
        return heads

    def finish(self, number: int) -> None:
        """Free what only this prompt needed, unless that has been done."""
        if number not in self._finished:
            self._finished.add(number)
            self._batch.discard(number)

    def close(self) -> None:
        self._batch.close()

    def _head(self, teacher_hidden: Tensor) -> Head:
        """Only the input of the teacher's LM head is kept. Both models' logits are made a block at a time."""
        config = self._context.config

        def head(student: AttachedModel, hidden: Tensor, places: Tensor) -> Tensor:
            def of_block(hidden: Tensor, of_teacher: Tensor) -> Tensor:
                teacher = student if student.lm is self._model.lm else self._model
                with torch.no_grad():
                    teacher_logits = teacher.logits(of_teacher)
                return divergence(student.logits(hidden), teacher_logits, config.beta, config.temperature)

            return in_blocks(student, of_block, hidden, teacher_hidden[places])

        return head
