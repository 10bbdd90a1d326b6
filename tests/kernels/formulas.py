"""Each Triton kernel on seeded inputs, beside plain autograd over the whole matrix of scores in float64."""

import torch

from longstraw.attention.decode.dense import SampleBatch
from longstraw.attention.dense.accumulating import Accumulating
from longstraw.attention.kernel import Backward, KeyRun, Scoring
from longstraw.attention.selected.by_pages import ByPages
from longstraw.attention.selected.kernel import NO_KEY, SparseBackward
from longstraw.kernels.probing import seeded_normal
from longstraw.kernels.triton import decode, indexer
from longstraw.state.pages import OwnPage


def by_formula(q, k, v, is_seen, scoring, sinks=None):
    k, v = (tensor.repeat_interleave(q.size(1) // k.size(1), 1) for tensor in (k, v))
    scores = q @ k.mT * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    scores = scores.masked_fill(~is_seen, -torch.inf)
    with_sinks = scores if sinks is None else torch.cat([scores, sinks.view(-1, 1, 1).expand(*q.shape[:3], 1)], 3)
    lse = with_sinks.logsumexp(3)
    return (scores - lse.unsqueeze(3)).exp() @ v, lse


def leaves(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def joined(tensors, batch):
    return torch.cat([tensor.expand(batch, -1, -1, -1) for tensor in tensors], 2)


def zeros(like):
    return torch.zeros_like(like, dtype=torch.float32)


def paged(case, batch, tokens, page_tokens, window, has_sinks):
    draw, kernel = seeded_normal(case.device, case.dtype), Accumulating()
    key_heads = 2 if case.group <= 2 else 1
    scoring, heads = Scoring(case.width**-0.5, window, case.softcap), key_heads * case.group
    q, grad = draw(2, batch, tokens, heads, case.width).transpose(2, 3)
    sinks = draw(heads).float() if has_sinks else None
    runs, start = [], 0
    for rows, length in [*((1, length) for length in page_tokens), (batch, tokens)]:
        k, v = draw(2, rows, key_heads, length, case.width)
        runs.append(KeyRun(OwnPage(0, (k, v), (zeros(k), zeros(v))), slice(0, length), range(start, start + length)))
        start += length
    new = runs[-1].positions
    attended = (zeros(q), sinks.view(-1, 1).expand(q.shape[:3]).clone()) if has_sinks else None
    for run in runs:
        attended = kernel.attend(q, new, run, scoring, attended)
    queries = Backward(grad, q, attended[0].to(q.dtype), attended[1], zeros(q), new, True)
    for run in runs:
        kernel.add_gradients(queries, run, scoring)
    found = [*attended, queries.dq, *(gradient for run in runs for gradient in run.page.gradients)]

    wide_q, *wide = leaves(q, *(tensor for run in runs for tensor in run.page.tensors))
    ages = torch.arange(new.start, new.stop, device=q.device).unsqueeze(1) - torch.arange(new.stop, device=q.device)
    is_seen = (ages >= 0) & (ages < (window or new.stop))
    out, lse = by_formula(wide_q, joined(wide[::2], batch), joined(wide[1::2], batch), is_seen, scoring, sinks)
    return found, [out, lse, *torch.autograd.grad(out, [wide_q, *wide], grad.double())]


def decoded(case, own_tokens, strangers, prompt_tokens, window):
    """The prompt comes as two pages, of which the first may be empty."""
    sample = SampleBatch(tuple(own_tokens), strangers, prompt_tokens, 1 if case.is_latent else 2, 32, window)
    q, tables, pool, [(_, prompt)], scoring, width = sample.arguments(case._replace(has_window=bool(window)))
    cut = prompt_tokens // 3
    parts = {0: slice(cut), cut: slice(cut, None)} if cut else {0: slice(None)}
    pages = [(0, OwnPage(start, tuple(t[:, :, part] for t in prompt.tensors))) for start, part in parts.items()]
    found = decode.attend(q, tables, pool, pages, width, scoring.scale, scoring.window, scoring.softcap)

    wanted = []
    for row, tokens in enumerate(own_tokens):
        seen = []
        for own, shared in zip(pool, prompt.tensors, strict=True):
            own = own[tables.blocks[row]].transpose(0, 1).flatten(1, 2)[None, :, :tokens]
            whole = own if row >= len(own_tokens) - strangers else torch.cat([shared, own], 2)
            seen.append(whole[:, :, -(window or whole.size(2)) :].double())
        is_seen = torch.tensor(True, device=q.device)
        wanted.append(by_formula(q[row].double()[None, :, None], seen[0], seen[-1][..., :width], is_seen, scoring))
    return found, [torch.cat(part).squeeze(2) for part in zip(*wanted, strict=True)]


def sparse(case, batch, tokens, page_tokens, count):
    draw, kernel, scale = seeded_normal(case.device, case.dtype), ByPages(), case.width**-0.5
    q, grad = draw(batch, tokens, case.group, case.width), draw(batch, tokens, case.group, case.value_width)
    pages, start = [], 0
    for rows, length in [*((1, length) for length in page_tokens), (batch, tokens)]:
        latents = draw(rows, 1, length, case.width)
        pages.append(OwnPage(start, (latents,), (zeros(latents),)))
        start += length
    selection = draw(batch, tokens, start).float().topk(min(count, start)).indices
    selection[:, 0, 1:] = NO_KEY
    out, lse = kernel.attend(q, selection.int(), pages, case.value_width, scale)
    dq = kernel.backward(SparseBackward(grad, q, (grad * out).sum(3), lse, True), selection.int(), pages, scale)
    found = [out, lse, dq, *(page.gradients[0] for page in pages)]

    wide_q, *wide = leaves(q, *(page.tensors[0] for page in pages))
    keys = joined(wide, batch)
    is_seen = (selection.unsqueeze(3) == torch.arange(start, device=q.device)).any(2).unsqueeze(1)
    out, lse = by_formula(wide_q.transpose(1, 2), keys, keys[..., : case.value_width], is_seen, Scoring(scale))
    out, lse = out.transpose(1, 2), lse.transpose(1, 2)
    return found, [out, lse, *torch.autograd.grad(out, [wide_q, *wide], grad.double())]


def index_scores(case, batch, queries, keys, shares_keys):
    draw = seeded_normal(case.device, case.dtype)
    q, weights = draw(batch, queries, case.group, case.width), draw(batch, queries, case.group)
    k = draw(1 if shares_keys else batch, keys, case.width)
    by_head = torch.einsum("bqhw,bkw->bqhk", q.double(), k.double().expand(batch, -1, -1)).relu()
    return [indexer.index_scores(q, weights, k)], [(weights.unsqueeze(3) * by_head).sum(2)]
