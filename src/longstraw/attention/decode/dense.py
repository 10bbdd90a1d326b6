"""Full and windowed attention while decoding: the fast path, and the batches on which its kernels are tried."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from longstraw.attention.decode import cpu_kernel
from longstraw.attention.decode.operators import in_operators
from longstraw.attention.decode.parts import Decoded, finished
from longstraw.attention.kernel import Scoring
from longstraw.kernels.probing import are_close, rounding_tolerance, seeded_normal
from longstraw.kernels.registry import TRITON, Candidate, Case, FastPath, Trial
from longstraw.parallel.context_parallel import SequenceShard
from longstraw.specs.arithmetic import ceil_div
from longstraw.state.decoding import NO_BLOCK, BatchTables, Decoding, SpanRows
from longstraw.state.pages import OwnPage, Page, Tensors

# It takes `[batch, heads, width]` queries, the tables, the pool, the pages after their spans' indices, the scoring and
# how many channels of the values are wanted.
DecodeKernel = Callable[[Tensor, BatchTables, Tensors, Iterable[tuple[int, Page]], Scoring, int], Decoded]

_WIDEST_VALUES = 512


def decode_attention(
    q: Tensor, decoding: Decoding, shard: SequenceShard, scoring: Scoring, sinks: Tensor | None, value_width: int
) -> Tensor:
    """Return the attention of `[batch, heads, 1, width]` queries, as `[batch, 1, heads, value_width]`."""
    return finished(decode_on_this_rank(q, decoding, scoring, value_width), shard, sinks)


def decode_on_this_rank(q: Tensor, decoding: Decoding, scoring: Scoring, value_width: int) -> Decoded:
    """Return the attention over the keys that this rank holds."""
    tables, pool = decoding.tables, decoding.pool
    kernel: DecodeKernel = in_operators  # no other has fixed windows or blocks
    if (q.is_cuda or decoding.compiles) and not scoring.is_chunked and scoring.stride == 1:
        shape = (q.size(3), value_width, q.size(1) // pool[0].size(1))
        kernel = DECODING.choose(Case(q.device, q.dtype, *shape, bool(scoring.window), scoring.softcap, len(pool) == 1))

    def scaled_queries(span: int) -> Tensor:
        return q[tables.spans[span].rows] * scoring.scale

    pages = decoding.span_pages(scoring.window, scaled_queries)
    return kernel(q.squeeze(2), tables, pool, pages, scoring, value_width)


class SampleBatch(NamedTuple):
    """The lengths of a made-up batch. Its first rows follow one prompt, and the last `strangers` follow none."""

    own_tokens: tuple[int, ...]  # of each row, with the new one
    strangers: int
    prompt_tokens: int
    key_heads: int
    block_tokens: int
    window: int  # if the case has one

    def arguments(self, case: Case) -> tuple[Tensor, BatchTables, Tensors, list[tuple[int, Page]], Scoring, int]:
        """Return what a `DecodeKernel` takes, with seeded queries, keys and values."""
        draw = seeded_normal(case.device, case.dtype)
        tables = self._tables(case.device)
        widths = (case.width,) if case.is_latent else (case.width, case.value_width)
        q = draw(len(self.own_tokens), self.key_heads * case.group, case.width) * (case.softcap or 1) ** 0.5
        pool = tuple(draw(len(tables.owners), self.key_heads, self.block_tokens, width) for width in widths)
        page = OwnPage(0, tuple(draw(1, self.key_heads, self.prompt_tokens, width) for width in widths))
        scoring = Scoring(case.width**-0.5, self.window if case.has_window else None, case.softcap)
        return q, tables, pool, [(0, page)], scoring, case.value_width

    def _tables(self, device: torch.device) -> BatchTables:
        """Give the rows their blocks in turns, so that no row's are neighbours."""
        counts = [ceil_div(tokens, self.block_tokens) for tokens in self.own_tokens]
        blocks = [[NO_BLOCK] * max(counts) for _ in counts]
        owners: list[int] = []
        block_starts = []
        for turn in range(max(counts)):
            for row, count in enumerate(counts):
                if turn < count:
                    blocks[row][turn] = len(owners)
                    owners.append(row)
                    block_starts.append(turn * self.block_tokens)
        followers = list(range(len(counts) - self.strangers))
        new = partial(torch.tensor, dtype=torch.long, device=device)
        return BatchTables(
            block_tokens=self.block_tokens,
            scratch_block=len(owners),
            starts=new([self.prompt_tokens] * len(followers) + [0] * self.strangers),
            lengths=new(self.own_tokens) - 1,
            blocks=new(blocks),
            owners=new(owners),
            block_starts=new(block_starts),
            spans=(SpanRows(new(followers + followers[-1:] * self.strangers), new(followers + [-1] * self.strangers)),),
            longest_span=self.prompt_tokens,
        )


_QUERY_TILES = (16, 32, 64)
_PROBE = SampleBatch((300, 3), strangers=1, prompt_tokens=530, key_heads=2, block_tokens=256, window=50)
_TIMED = {  # indexed by `on_gpu`
    False: SampleBatch((512,) * 8, strangers=0, prompt_tokens=4096, key_heads=4, block_tokens=128, window=1024),
    True: SampleBatch((2048,) * 8, strangers=0, prompt_tokens=32_768, key_heads=8, block_tokens=256, window=1024),
}


def _agrees(kernel: DecodeKernel, case: Case) -> bool:
    """Compare at each number of a prompt's queries for which a GPU's kernel is compiled anew."""
    short_rows = {max(0, queries // case.group - len(_PROBE.own_tokens)) for queries in _QUERY_TILES if case.on_gpu}
    batches = (_PROBE._replace(own_tokens=(2,) * rows + _PROBE.own_tokens) for rows in short_rows or {0})
    return all(_agrees_on(batch, kernel, case) for batch in batches)


def _agrees_on(batch: SampleBatch, kernel: DecodeKernel, case: Case) -> bool:
    q, tables, pool, [(span, page)], scoring, width = batch.arguments(case)
    found = kernel(q, tables, pool, [(span, page)], scoring, width)
    wide_pool, wide_page = (tuple(tensor.float() for tensor in tensors) for tensors in (pool, page.tensors))
    wanted = in_operators(q.float(), tables, wide_pool, [(span, OwnPage(0, wide_page))], scoring, width)
    return are_close((found.out, found.lse()), (wanted.out, wanted.lse()), rounding_tolerance(case.dtype))


def _trial(kernel: DecodeKernel, case: Case) -> Trial:
    batch = _TIMED[case.on_gpu]._replace(key_heads=1) if case.is_latent else _TIMED[case.on_gpu]
    arguments = batch.arguments(case)
    tokens = len(batch.own_tokens) * batch.window if case.has_window else batch.prompt_tokens + sum(batch.own_tokens)
    token_bytes = sum(tensor[0, :, 0].nbytes for tensor in arguments[2])
    return Trial(tokens * token_bytes, "B", partial(kernel, *arguments))


def _in_triton(_case: Case) -> DecodeKernel:
    from longstraw.kernels.triton.decode import attend

    def kernel(
        q: Tensor, tables: BatchTables, pool: Tensors, pages: Iterable[tuple[int, Page]], scoring: Scoring, width: int
    ) -> Decoded:
        out, lse = attend(q, tables, pool, pages, width, scoring.scale, scoring.window, scoring.softcap)
        return Decoded(out, lambda: lse)

    return kernel


DECODING = FastPath[DecodeKernel](
    "decoding",
    [
        Candidate(
            "Triton", _in_triton, lambda case: case.has_tensor_cores and case.value_width <= _WIDEST_VALUES, TRITON
        ),
        Candidate("C, compiled by gcc", cpu_kernel.compile_for, cpu_kernel.suits),
    ],
    Candidate("torch's operators", lambda _: in_operators),
    _agrees,
    _trial,
)
