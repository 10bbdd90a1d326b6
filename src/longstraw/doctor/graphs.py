"""Samples from a small random model with CUDA graphs, and compares that with plain steps."""

import time
import warnings
from itertools import takewhile

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from longstraw.data.trajectory import Trajectory
from longstraw.doctor.check import Check, outcome
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Span, no_progress
from longstraw.engine.verify.admission import attach
from longstraw.kernels.probing import why_unusable

_NAME = "CUDA graphs"
_SHAPE = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
_ROWS, _PROMPT_TOKENS = 4, 100
_TOLERANCE = 0.05  # between two log-probabilities of one token


def check_graphs(device: torch.device, dtype: torch.dtype, tokens: int = 300) -> Check:
    """Its rate counts steps. There are enough of them that the rows outgrow the first graph."""
    if device.type != "cuda":
        return Check(_NAME, "skipped", "only a GPU has them")
    rates = []

    def agrees() -> bool:
        with torch.device(device):
            model = Qwen3ForCausalLM(Qwen3Config(**_SHAPE, **_HEADS)).to(dtype)
        span = Span(attach(model), torch.arange(_PROMPT_TOKENS, device=device), 64, 128, False)
        span.read(no_progress)
        starts = [Start(span, 1, key) for key in range(_ROWS)]
        plain = sample(starts, Sampling(tokens), _ROWS, no_progress)
        started = time.perf_counter()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Sampling runs without CUDA graphs")
            captured = sample(starts, Sampling(tokens), _ROWS, no_progress, captures=True)
        rates.append(tokens / (time.perf_counter() - started))
        return all(map(_are_alike, captured, plain))

    return outcome(_NAME, why_unusable(agrees), next(iter(rates), None), "steps")


def _are_alike(found: Trajectory, wanted: Trajectory) -> bool:
    """Compare up to the first token that differs, since rounding may tip a draw."""
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(found.ids, wanted.ids, strict=True))))
    gaps = [abs(ours - theirs) for ours, theirs in zip(found.logprobs[:shared], wanted.logprobs, strict=False)]
    return bool(gaps) and max(gaps) <= _TOLERANCE
