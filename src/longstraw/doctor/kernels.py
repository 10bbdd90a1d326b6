"""Tries every kernel of every fast path, on the shapes of models that are in wide use."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from longstraw.attention.decode.dense import DECODING
from longstraw.attention.decode.masked import MASKED_ATTENTION
from longstraw.attention.delta_rule import CHANNEL_DELTA_RULE, CHANNEL_DELTA_RULE_STEP, DELTA_RULE, DELTA_RULE_STEP
from longstraw.attention.dense.select import ATTENTION
from longstraw.attention.selected.select import INDEX_SCORES, SPARSE_ATTENTION
from longstraw.attention.state_space import SCAN, SCAN_STEP
from longstraw.doctor.check import Check
from longstraw.kernels.registry import Case, FastPath, best, label, reference_verdict, timed, try_candidates
from longstraw.models.fused.frozen import FROZEN_PRODUCTS
from longstraw.models.fused.projections import PRODUCTS_OF_FEW_ROWS


def cases(device: torch.device, dtype: torch.dtype) -> list[tuple[FastPath[Any], Case]]:
    case = partial(Case, device, dtype)
    qwen3, qwen3_5, latent = case(128, 128, 4), case(256, 256, 6), case(576, 512, 64, is_latent=True)
    gpt_oss = case(64, 64, 8, has_window=True)
    found: list[tuple[FastPath[Any], Case]] = [
        *((ATTENTION, each) for each in (qwen3, qwen3_5, gpt_oss)),
        *((DECODING, each) for each in (qwen3, qwen3_5, latent)),
        (SPARSE_ATTENTION, latent),
        (INDEX_SCORES, case(128, group=32)),
        (MASKED_ATTENTION, case(576)),
        *(
            (path, case(128, 128))
            for path in (DELTA_RULE, DELTA_RULE_STEP, CHANNEL_DELTA_RULE, CHANNEL_DELTA_RULE_STEP)
        ),
        *((path, case(128, 64)) for path in (SCAN, SCAN_STEP)),
    ]
    if device.type == "cpu":
        found += [(FROZEN_PRODUCTS, case()), (PRODUCTS_OF_FEW_ROWS, case())]
    return found


def check_kernels(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    """Yield a check for each kernel that suits a case, and one for the reference where a run would take that."""
    for path, case in cases(device, dtype):
        verdicts = [timed(path, verdict, case) for verdict in try_candidates(path, case)]
        chosen = best(verdicts, case)
        if chosen is None:
            chosen = timed(path, reference_verdict(path, case), case)
            verdicts.append(chosen)
        for each in verdicts:
            name = f"{label(path, case)}: {each.name}"
            yield Check(name, each.status, each.problem, each.rate, each.unit, is_used=each is chosen)
