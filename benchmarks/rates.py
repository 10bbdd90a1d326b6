"""Each phase's FLOP/s, against the bound that this machine's matrix products and fused attention set."""

import argparse
import json
import time
from statistics import median

from benchmarks.command import PHASES, Case, print_row, require
from benchmarks.process import measure
from benchmarks.steps import MODEL

TOKENS, RESPONSE_TOKENS, LEAST_SHARE = 8192, 32, 0.75


def bounds(kept_tokens: int) -> dict[str, object]:
    """The rates of bare loops on a chunk's shapes, and the FLOPs that the planner counts in each phase."""
    import torch

    from longstraw import LongStrawConfig
    from longstraw.attention.select import select_kernel
    from longstraw.models.source import find_source
    from longstraw.plan.work import FUSED_BACKWARD, step_work
    from longstraw.runtime.fitting import fit_job, planned_dtype

    config = LongStrawConfig(
        model_name=MODEL, device="cpu", max_completion_length=RESPONSE_TOKENS, kept_tokens=kept_tokens
    )
    source, dtype = find_source(config, None), planned_dtype(config, None)
    fit, shape = fit_job(config, source, None, TOKENS), source.config
    chunk, width = fit.sizes.chunk_size, shape.hidden_size // shape.num_attention_heads

    def draw(*size: int) -> torch.Tensor:
        return torch.randn(size).to(dtype)

    def rate(flops: float, run) -> float:
        times = []
        while sum(times) < 3:
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
        return flops / median(times)

    x, weight = draw(chunk, shape.hidden_size), draw(shape.intermediate_size, shape.hidden_size)
    out = draw(chunk, shape.intermediate_size)
    q, k = draw(1, 2 * torch.get_num_threads(), 3 * chunk, width), draw(1, 2 * torch.get_num_threads(), 4096, width)
    kernel, pairs = select_kernel(q.device, dtype, width, width), 4 * q.numel() * k.size(2)
    result = kernel.forward(q, k, k, False, 0.1)
    return {
        "matmul": rate(2 * chunk * weight.numel(), lambda: torch.mm(x, weight.T, out=out)),
        "forward": rate(pairs, lambda: kernel.forward(q, k, k, False, 0.1)),
        "backward": rate(FUSED_BACKWARD * pairs, lambda: kernel.backward(q, q, k, k, *result, False, 0.1)),
        "flops": {
            name: (work.matmul_flops, work.attention_flops) for name, work in step_work(fit.job, fit.sizes).items()
        },
        "backward_passes": FUSED_BACKWARD,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bounds", type=int, metavar="KEPT_TOKENS", help="Measure the bounds, in this process.")
    if (kept_tokens := parser.parse_args().bounds) is not None:
        print(json.dumps(bounds(kept_tokens)))
        return
    (step,) = Case("SmolLM2-135M", TOKENS, RESPONSE_TOKENS).train().steps
    found = measure("benchmarks.rates", "--bounds", str(step["tokens/kept"]), first_key="matmul")
    rates = ", ".join(f"{name} {found[name] / 1e9:.0f}" for name in ("matmul", "forward", "backward"))
    print(f"GFLOP/s of matrix products, and of attention: {rates}. {step['tokens/kept']:,} tokens kept their graphs.\n")
    print_row("Phase", "TFLOP: matrices, attention", "Time", "GFLOP/s", "Share of the bound", header=True)
    passes, shares = found["backward_passes"], {}
    backward = {
        "replay": found["flops"]["replay"][1] * passes / (1 + passes),
        "sweep": found["flops"]["read"][1] * passes,
    }
    for phase in PHASES:
        (matrices, attention), seconds, back = found["flops"][phase], step[f"time/{phase}"], backward.get(phase, 0)
        shares[phase] = (
            matrices / found["matmul"] + (attention - back) / found["forward"] + back / found["backward"]
        ) / seconds
        counts = f"{matrices / 1e12:.2f}, {attention / 1e12:.2f}"
        print_row(
            phase, counts, f"{seconds:.1f} s", f"{(matrices + attention) / seconds / 1e9:.0f}", f"{shares[phase]:.0%}"
        )
    require({f"{phase} reaches {LEAST_SHARE:.0%}": shares[phase] >= LEAST_SHARE for phase in ("read", "sweep")})


if __name__ == "__main__":
    main()
