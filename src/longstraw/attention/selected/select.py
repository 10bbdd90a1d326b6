"""The fast paths of sparse attention and of its indexer's scores, and the inputs on which their kernels are tried."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longstraw.attention.selected.gathered import Gathered
from longstraw.attention.selected.kernel import NO_KEY, SparseBackward, SparseKernel
from longstraw.kernels.probing import are_close, rounding_tolerance, seeded_normal
from longstraw.kernels.registry import TRITON, Candidate, Case, FastPath, Trial
from longstraw.plan.costs.work import FUSED_BACKWARD
from longstraw.state.pages import OwnPage, accumulation_dtype

_WIDEST_VALUES = 512
_WIDEST_INDEX_KEYS = 256


class SampleChunk(NamedTuple):
    """The lengths of a made-up chunk, whose queries select keys at random."""

    batch: int
    tokens: int
    page_tokens: tuple[int, ...]
    selected: int

    def attend_and_differentiate(self, kernel: SparseKernel, case: Case) -> Callable[[], list[Tensor]]:
        """Return a forward and a backward pass, which gives the output, the LSE and the gradients."""
        draw = seeded_normal(case.device, case.dtype)
        q, grad = (draw(self.batch, self.tokens, case.group, width) for width in (case.width, case.value_width))
        latents = [draw(1, 1, tokens, case.width) for tokens in self.page_tokens]
        latents.append(draw(self.batch, 1, self.tokens, case.width))
        ranks = draw(self.batch, self.tokens, sum(self.page_tokens) + self.tokens)
        selection = ranks.topk(self.selected).indices.int()
        selection[:, 0, 1:] = NO_KEY
        scale, wide = case.width**-0.5, accumulation_dtype(case.dtype)

        def run() -> list[Tensor]:
            pages, start = [], 0
            for tensor in latents:
                pages.append(OwnPage(start, (tensor,), (torch.zeros_like(tensor, dtype=wide),)))
                start += tensor.size(2)
            out, lse = kernel.attend(q, selection, pages, case.value_width, scale)
            queries = SparseBackward(grad, q, (grad.to(wide) * out).sum(-1), lse, keys_need_gradient=True)
            dq = kernel.backward(queries, selection, pages, scale)
            return [out, lse, dq, *(page.gradients[0] for page in pages)]

        return run


_PROBE = SampleChunk(2, 3, (50, 7), 40)
_TIMED = {False: SampleChunk(1, 32, (2048,), 256), True: SampleChunk(1, 512, (16_384,), 2048)}  # indexed by `on_gpu`


def _attention_agrees(kernel: SparseKernel, case: Case) -> bool:
    found, wanted = (_PROBE.attend_and_differentiate(one, case)() for one in (kernel, Gathered()))
    return are_close(found, wanted, rounding_tolerance(case.dtype))


def _attention_trial(kernel: SparseKernel, case: Case) -> Trial:
    chunk = _TIMED[case.on_gpu]
    flops = 2 * (case.width + case.value_width) * case.group * chunk.tokens * chunk.selected
    return Trial((1 + FUSED_BACKWARD) * flops, "FLOP", chunk.attend_and_differentiate(kernel, case))


def _by_pages(_case: Case) -> SparseKernel:
    from longstraw.attention.selected.by_pages import ByPages

    return ByPages()


SPARSE_ATTENTION = FastPath[SparseKernel](
    "sparse attention",
    [Candidate("Triton", _by_pages, lambda case: case.has_tensor_cores and case.value_width <= _WIDEST_VALUES, TRITON)],
    Candidate("gathered products", lambda _: Gathered()),
    _attention_agrees,
    _attention_trial,
)


class IndexKernel(NamedTuple):
    # It takes `[batch, queries, heads, width]` queries, their `[batch, queries, heads]` weights and `[batch or 1, keys,
    # width]` keys. It returns the sum over heads of `weights * relu(q . key)`, as `[batch, queries, keys]` in fp32.
    scores: Callable[[Tensor, Tensor, Tensor], Tensor]
    is_fused: bool  # or else it computes in fp32, and stores each head's scores


def index_kernel(q: Tensor) -> IndexKernel:
    """Return the kernel for queries like these, whose last axes are heads and width."""
    return INDEX_SCORES.choose(Case(q.device, q.dtype, q.size(-1), group=q.size(-2)))


def _scores_in_products(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    by_head = (q.float().flatten(1, 2) @ k.float().mT).relu_().unflatten(1, q.shape[1:3])
    return (weights.float().unsqueeze(2) @ by_head).squeeze(2)


def _index_inputs(case: Case, batch: int, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    draw = seeded_normal(case.device, case.dtype)
    return draw(batch, queries, case.group, case.width), draw(batch, queries, case.group), draw(1, keys, case.width)


def _index_agrees(kernel: IndexKernel, case: Case) -> bool:
    inputs = _index_inputs(case, 2, 70, 150)
    return are_close([kernel.scores(*inputs)], [_scores_in_products(*inputs)], 2e-3)


def _index_trial(kernel: IndexKernel, case: Case) -> Trial:
    queries, keys = (512, 8192) if case.on_gpu else (32, 2048)
    run = partial(kernel.scores, *_index_inputs(case, 1, queries, keys))
    return Trial(2 * queries * keys * case.group * case.width, "FLOP", run)


def _scores_in_triton(_case: Case) -> IndexKernel:
    from longstraw.kernels.triton.indexer import index_scores

    return IndexKernel(index_scores, is_fused=True)


INDEX_SCORES = FastPath[IndexKernel](
    "indexer's scores",
    [
        Candidate(
            "Triton", _scores_in_triton, lambda case: case.has_tensor_cores and case.width <= _WIDEST_INDEX_KEYS, TRITON
        )
    ],
    Candidate("matrix products", lambda _: IndexKernel(_scores_in_products, is_fused=False)),
    _index_agrees,
    _index_trial,
)
