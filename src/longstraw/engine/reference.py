"""Log-probabilities under the reference model. Its weights never move, so a document's state serves later steps too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import torch

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.tokens import Ids, tokenize
from longstraw.engine.decode.sample import Response
from longstraw.engine.prefixes import Path
from longstraw.engine.replay import Replay, replay
from longstraw.engine.span import Span
from longstraw.engine.verify.admission import attach
from longstraw.models.attach import AttachedModel
from longstraw.models.reference import Reference
from longstraw.rollouts.prompt_specs import PromptSpec
from longstraw.specs.passes import Pass
from longstraw.specs.placement import TierBudget
from longstraw.specs.sizes import LEAST_SHARED_TOKENS, QUESTION_TOKENS

_TEMPLATE_TOKENS = 32  # allowed for what a chat template writes after the question
_CUT_EVERY = 32  # tokens, so that questions which join the text differently still agree on the cut


class ReferenceReader:
    def __init__(self, context: RunContext) -> None:
        self._context, self._reference = context, Reference(context.model)
        self._documents: list[Span] = []  # the least recently used first

    @contextmanager
    def reading(self, brief: PromptSpec) -> Iterator[Callable[[Sequence[Response]], Replay]]:
        """Yields a function that replays responses to this prompt."""
        context, path = self._context, brief.path
        ids = np.concatenate([run.ids for run in path.runs])

        def score(responses: Sequence[Response]) -> Replay:
            targets = [torch.tensor(response.ids) for response in responses]
            context.count_responses(question, responses)
            return replay(question, path.head, targets, context.config.temperature, context.sizes.replay_tokens)

        with torch.no_grad(), self._reference.model() as reference:
            model = attach(reference, context.world.cp_group)
            document_ids = ids[: brief.document_tokens]
            document = self._take_document(document_ids)
            self._make_room(model, len(ids))
            self._documents.append(document or self._read(model, document_ids, None))
            with closing(self._read(model, ids[self._documents[-1].stop :], self._documents[-1])) as question:
                yield score
            # An adapter may train some of the base model's own weights, such as its biases.
            if any(weight.requires_grad for weight in reference.parameters()):
                self.forget()

    def forget(self) -> None:
        while self._documents:
            self._documents.pop().close()

    @property
    def _room(self) -> TierBudget:
        return self._context.sizes.reference_tier_budget.remaining_after(
            *(span.placement.state_bytes for span in self._documents)
        )

    def _take_document(self, ids: Ids) -> Span | None:
        """Only one of just these tokens. Another cut would round differently, and a resumed run has none stored."""
        found = next((span for span in self._documents if np.array_equal(span.ids.numpy(), ids)), None)
        if found:
            self._documents.remove(found)
        return found

    def _make_room(self, model: AttachedModel, tokens: int) -> None:
        shape = self._context.shape(model, tokens, False)
        needed = shape.state_bytes() + shape.state_bytes(tokens)  # the question has a last boundary too
        while self._documents and not self._room.fits_on_device(needed):
            self._documents.pop(0).close()

    def _read(self, model: AttachedModel, ids: Ids, parent: Span | None) -> Span:
        with self._context.monitor.phase("reference", len(ids)) as progress:
            span = self._context.span(model, ids, False, parent, self._room)
            span.read(progress)
        self._context.tokens["reference"] += len(ids)
        self._context.passes.append(Pass(range(span.start, span.stop), 1))
        return span


def document_tokens(context: RunContext, example: Example, path: Path) -> int:
    """How much of this prompt other questions are likely to share: no more than the step's own do."""
    row, tokens = example.row, len(example.prompt_ids) - 1
    after = "\n".join(row.texts).rpartition((row.context or "").strip() or "\n\n")[2]
    question = len(tokenize(context.tokenizer, after, False, 8 * QUESTION_TOKENS)) + _TEMPLATE_TOKENS
    is_found = question <= min(8 * QUESTION_TOKENS, tokens // 2)
    guesses = [tokens - question if is_found else tokens, tokens - len(path.runs[-1].ids)]
    least = max(tokens // 2, LEAST_SHARED_TOKENS[context.sizes.on_gpu])
    return min((guess - guess % _CUT_EVERY for guess in guesses if least < guess < tokens), default=tokens)
