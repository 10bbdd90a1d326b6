"""Prompts as the reference model reads them. Until its weights move, a document's state serves later steps too."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.tokens import tokenize
from longstraw.engine.episodes.index import SpanIndex
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.prompt import Prompt
from longstraw.engine.span import Span
from longstraw.engine.verify.admission import attach
from longstraw.models.reference import Reference
from longstraw.specs.placement import StateShape, TierBudget
from longstraw.specs.sizes import LEAST_SHARED_TOKENS, QUESTION_TOKENS

_TEMPLATE_TOKENS = 32  # allowed for what a chat template writes after the question
_CUT_EVERY = 32  # tokens, so that questions which join the text differently still agree on the cut
_MOST_QUESTION_TOKENS = 8 * QUESTION_TOKENS


class ReferenceReader:
    """Reads prompts with the reference model, and caches the state of their documents."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        config = context.config
        if config.ref_model_name:
            self._reference = Reference(context.second_model(config.ref_model_name), keeps_adapter=True)
        else:
            self._reference = Reference(context.model, config.reference_adapter)
        self._documents: list[Span] = []  # the least recently used first

    @property
    def own_model(self) -> nn.Module:
        return self._reference.module

    def begin(self, step: int) -> None:
        """Turn to `step`, or to 0 for an evaluation. The cache is emptied if the weights may have moved."""
        config = self._context.config
        if config.sync_ref_model and (not step or (step - 1) % config.ref_model_sync_steps == 0):
            self.forget()

    @contextmanager
    def read(self, path: PromptPath, document_tokens: int, length: int) -> Iterator[Prompt]:
        """Yield the prompt under the reference model, with gradients off. Its first `document_tokens` are cached.

        `length` is that of the prompt with its longest response.
        """
        sizes = self._context.sizes
        ids = torch.from_numpy(np.concatenate([segment.ids for segment in path.segments]))
        with torch.no_grad(), self._reference.model() as model:
            attached = attach(model, self._context.world.cp_group)
            document = self._take_document(ids[:document_tokens], attached.rope.length_for(length))
            self._evict_for(attached.state_shape(len(ids), sizes.chunk_size, sizes.page_size, keeps_gradient=False))
            if document:
                self._documents.append(document)
            # The cached documents belong to earlier trees, so this one gets only what they leave.
            tree = self._context.prompt_tree(attached, tier_budget=self._free_budget(), read_phase="reference")
            if not document:
                document = tree.read(ids[:document_tokens], keeps_gradient=False, sequence_length=length)
                self._documents.append(document)
            question = tree.read(ids[document.stop :], document, keeps_gradient=False)
            with Prompt(tree, question, path.last_token) as prompt:
                yield prompt
            # An adapter may train some of the base model's own weights, such as its biases.
            if any(weight.requires_grad for weight in model.parameters()):
                self.forget()

    @contextmanager
    def empty_index(self) -> Iterator[SpanIndex]:
        """Yield an empty tree of the reference model, for episodes. Nothing of it is cached."""
        context = self._context
        with self._reference.model() as model:
            attached = attach(model, context.world.cp_group)
            budget = context.sizes.reference_tier_budget
            with closing(
                context.prompt_tree(attached, tier_budget=budget, read_phase="reference", holds_episodes=True)
            ) as tree:
                index = SpanIndex(tree, False, LEAST_SHARED_TOKENS[context.sizes.on_gpu])
                with index.wave():
                    yield index

    def forget(self) -> None:
        """Empty the cache."""
        while self._documents:
            self._documents.pop().close()

    def _free_budget(self) -> TierBudget:
        taken = [span.claim.state for span in self._documents]
        return self._context.sizes.reference_tier_budget.remaining_after(*taken)

    def _take_document(self, ids: Tensor, rope_length: int) -> Span | None:
        """Remove from the cache, and return, the document of exactly these tokens.

        One that is cut elsewhere would round differently, and a resumed run, whose cache is empty, would not repeat it.
        """
        for span in self._documents:
            if span.rope_length == rope_length and torch.equal(span.ids, ids):
                self._documents.remove(span)
                return span
        return None

    def _evict_for(self, prompt: StateShape) -> None:
        needed_bytes = prompt.state_bytes() + prompt.state_bytes(prompt.tokens)  # the question has a last boundary too
        while self._documents and not self._free_budget().fits_on_device(needed_bytes):
            self._documents.pop(0).close()


def guess_document_tokens(context: RunContext, example: Example, path: PromptPath) -> int:
    """Return how many of a prompt's tokens other questions are likely to share: no more than the step's own do."""
    row = example.row
    tokens = len(example.prompt_ids) - 1
    guesses = [tokens - len(path.segments[-1].ids)]

    end_of_document = (row.context or "").strip() or "\n\n"
    question = "\n".join(row.texts).rpartition(end_of_document)[2]
    question_tokens = len(tokenize(context.tokenizer, question, False, _MOST_QUESTION_TOKENS)) + _TEMPLATE_TOKENS
    if question_tokens <= min(_MOST_QUESTION_TOKENS, tokens // 2):
        guesses.append(tokens - question_tokens)

    least = max(tokens // 2, LEAST_SHARED_TOKENS[context.sizes.on_gpu])
    cuts = [guess - guess % _CUT_EVERY for guess in guesses if least < guess < tokens]
    return min(cuts, default=tokens)
