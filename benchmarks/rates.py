"""Each phase's FLOP/s, against the bound that this machine's matrix products and fused attention set.

A shared machine's speed drifts. So the bare loops run between a phase's chunks, with its clock stopped.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

import longstraw
from benchmarks.estimates import RESPONSE_TOKENS, english_ids, smol
from benchmarks.harness.command import print_row, require
from benchmarks.harness.steps import LORA_RANK, RESPONSES
from longstraw.attention.dense.select import ATTENTION
from longstraw.budget.fitting import fit_job
from longstraw.kernels.registry import Case
from longstraw.models.load.source import find_source
from longstraw.models.targets import add_lora
from longstraw.plan.costs.work import FUSED_BACKWARD, step_work

TOKENS, CHUNK_SIZE, PAGE_SIZE, LEAST_SHARE = 8192, 512, 4096, 0.75
SECONDS_PER_LOOP = 0.1

Loops = dict[str, tuple[float, Callable[[], object]]]  # the FLOPs of each, and what does them


def bare_loops(model: Any) -> Loops:
    """On a chunk's shapes, with everything in the cache and the same work for each thread."""
    shape, heads = model.config, torch.get_num_threads()

    def draw(*size: int) -> torch.Tensor:
        return torch.randn(size).to(model.dtype)

    x, weight = draw(CHUNK_SIZE, shape.hidden_size), draw(shape.intermediate_size, shape.hidden_size)
    out = draw(CHUNK_SIZE, shape.intermediate_size)
    q, k = draw(1, heads, 3 * CHUNK_SIZE, shape.head_dim), draw(1, heads, PAGE_SIZE, shape.head_dim)
    kernel = ATTENTION.choose(Case(q.device, q.dtype, shape.head_dim, shape.head_dim)).kernel
    pairs = 4 * q.numel() * PAGE_SIZE
    result = kernel.forward(q, k, k, False, 0.1)
    return {
        "matrices": (2 * CHUNK_SIZE * weight.numel(), lambda: torch.mm(x, weight.T, out=out)),
        "forward": (pairs, lambda: kernel.forward(q, k, k, False, 0.1)),
        "backward": (FUSED_BACKWARD * pairs, lambda: kernel.backward(q, q, k, k, *result, False, 0.1)),
    }


class Clock:
    """One phase's time, and the loops' rates during it."""

    def __init__(self, loops: Loops) -> None:
        self._loops, self._flops, self._spent = loops, Counter(), Counter()
        self._started = time.perf_counter()
        self.pause()

    def pause(self, _tokens: int = 0) -> None:
        self.seconds = time.perf_counter() - self._started - self._spent.total()
        for name, (flops, run) in self._loops.items():
            started = time.perf_counter()
            while time.perf_counter() - started < SECONDS_PER_LOOP:
                run()
                self._flops[name] += flops
            self._spent[name] += time.perf_counter() - started

    def rate(self, name: str) -> float:
        return self._flops[name] / self._spent[name]


def timed_step(model: Any) -> dict[str, Clock]:
    """Every chunk keeps its graph, as the trainer's do where memory allows."""
    loops, ids, clocks = bare_loops(model), english_ids(TOKENS), {}
    longstraw.read(model, ids[:2])  # the checks of a model's first use are not timed

    def start(phase: str) -> Callable[[int], None]:
        clocks[phase] = Clock(loops)
        return clocks[phase].pause

    with longstraw.read(model, ids, CHUNK_SIZE, kept_tokens=TOKENS, progress=start("read")) as prompt:
        responses = prompt.sample(RESPONSES, RESPONSE_TOKENS, min_new_tokens=RESPONSE_TOKENS, progress=start("sample"))
        stop = start("replay")
        (prompt.replay(responses).logprobs.sum(1) @ torch.linspace(-1, 1, RESPONSES)).backward()
        stop(0)
        prompt.backward(start("sweep"))
    return clocks


def main() -> None:
    model = add_lora(smol(), LORA_RANK, 2 * LORA_RANK, False)
    config = longstraw.LongStrawConfig(device="cpu", max_completion_length=RESPONSE_TOKENS, kept_tokens=TOKENS)
    fit = fit_job(config, find_source(config, model), model, TOKENS)
    work, shares = step_work(fit.job, fit.sizes), {}
    backward_share = {"replay": FUSED_BACKWARD / (1 + FUSED_BACKWARD), "sweep": 1}
    columns = ("TFLOP: matrices, attention", "Time", "GFLOP/s", "Bare GFLOP/s: matrices, forward, backward")
    print_row("Phase", *columns, "Share of the bound", header=True)
    for phase, clock in timed_step(model).items():
        matrices, attention = work[phase].matmul_flops, work[phase].attention_flops
        backward = attention * backward_share.get(phase, 0)
        flops = {"matrices": matrices, "forward": attention - backward, "backward": backward}
        shares[phase] = sum(count / clock.rate(name) for name, count in flops.items()) / clock.seconds
        print_row(
            phase,
            f"{matrices / 1e12:.2f}, {attention / 1e12:.2f}",
            f"{clock.seconds:.1f} s",
            f"{(matrices + attention) / clock.seconds / 1e9:.0f}",
            ", ".join(f"{clock.rate(name) / 1e9:.0f}" for name in flops),
            f"{shares[phase]:.0%}",
        )
    require({f"{phase} reaches {LEAST_SHARE:.0%}": shares[phase] >= LEAST_SHARE for phase in ("read", "sweep")})


if __name__ == "__main__":
    main()
