"""What the two opt-in approximations save, and their error: a sampled sweep, and sparse sampling."""

import argparse
import time
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, AutoTokenizer

import longstraw
from benchmarks.harness.command import english, gib, print_row, require_parts
from benchmarks.harness.models import random_model
from benchmarks.harness.steps import LORA_RANK, MODEL, RESPONSES
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import no_progress
from longstraw.models.devices import choose_dtype
from longstraw.models.targets import add_lora

SWEPT_TOKENS, CHUNK_SIZE, DRAWS, LEAST_SPEEDUP = 2049, 128, 12, 3
SPARSE_TOKENS, VISIBLE_TOKENS, LEAST_SAVING = 16_384, (1024, 2048, 4096), 8
RESPONSE_TOKENS = 32


def smol() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=choose_dtype("auto", torch.device("cpu")))


def hybrid() -> Any:
    """At stock initialisation a recurrent state is forgotten within a few tokens, and no weight would multiply."""
    model = random_model("hybrid-8")
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(0.005, 0.05).log_()
    return model


def english_ids(tokens: int) -> Tensor:
    return torch.tensor(AutoTokenizer.from_pretrained(MODEL)(english(tokens), verbose=False).input_ids[:tokens])


def sampled_sweep() -> dict[str, bool]:
    """Every draw has the same responses. Variance is a draw's mean squared error over the exact gradient's square."""
    columns = ("Sweep: exact, sampled", "Speed", "Cosine, mean (range)", "Variance", "Detached: cosine, squared error")
    print_row("Model", *columns, header=True)
    targets, ids = {}, english_ids(SWEPT_TOKENS)
    for name, make in (("SmolLM2-135M", smol), ("hybrid-8", hybrid)):
        torch.manual_seed(0)
        model = add_lora(make(), LORA_RANK, 2 * LORA_RANK, False)
        (exact, exact_seconds), detached, draws = _sweeps(model, ids)

        def cosine(found: Tensor, exact: Tensor = exact) -> float:
            return torch.cosine_similarity(found, exact, 0).item()

        def squared_error(found: Tensor, exact: Tensor = exact) -> float:
            return ((found - exact).norm() / exact.norm()).item() ** 2

        cosines, seconds = sorted(cosine(found) for found, _ in draws), fmean(seconds for _, seconds in draws)
        print_row(
            name,
            f"{exact_seconds:.2f} s, {seconds:.2f} s",
            f"{exact_seconds / seconds:.1f}x",
            f"{fmean(cosines):.2f} ({cosines[0]:.2f} to {cosines[-1]:.2f})",
            f"{fmean(squared_error(found) for found, _ in draws):.2f}",
            f"{cosine(detached):.2f}, {squared_error(detached):.2f}",
        )
        targets[f"{name}'s sampled sweep is {LEAST_SPEEDUP}x as fast"] = exact_seconds >= LEAST_SPEEDUP * seconds
    return targets


def _sweeps(model: Any, ids: Tensor) -> tuple[tuple[Tensor, float], Tensor, list[tuple[Tensor, float]]]:
    weights, advantages = [w for w in model.parameters() if w.requires_grad], torch.linspace(-1, 1, RESPONSES)

    def gradient() -> Tensor:
        return parameters_to_vector(weight.grad for weight in weights)

    def one(prompt: longstraw.Prompt, seed: int) -> tuple[Tensor, Tensor, float]:
        model.zero_grad()
        (prompt.replay(responses).logprobs.sum(1) @ advantages).backward()
        unswept, started = gradient(), time.perf_counter()
        prompt.backward(seed=seed)
        return unswept, gradient(), time.perf_counter() - started

    with longstraw.read(model, ids, CHUNK_SIZE) as whole, longstraw.read(model, ids, CHUNK_SIZE, "sampled") as some:
        responses = whole.sample(RESPONSES, RESPONSE_TOKENS, min_new_tokens=RESPONSE_TOKENS, seed=0)
        detached, exact, before = one(whole, 0)
        draws = [one(some, seed)[1:] for seed in range(DRAWS)]
        return (exact, fmean([before, one(whole, 0)[2]])), detached, draws


@torch.no_grad()
def sparse_sampling() -> dict[str, bool]:
    """One read serves every row. The gap is between a token's log-probability in sampling and in replay."""
    print_row("Tokens seen", "Read from disk", "Against dense", "Time", "Gap: mean, largest", header=True)
    ids, sampling, moved = english_ids(SPARSE_TOKENS), Sampling(RESPONSE_TOKENS), {}
    with longstraw.read(smol(), ids, 512, "detached", capsule_ratio=0.003, sparse_sampling_tokens=128) as prompt:
        span = prompt._span
        for span.visible_tokens in (None, *VISIBLE_TOKENS):
            before, started = prompt.usage.moved_bytes, time.perf_counter()
            responses = sample(
                [Start(span, int(ids[-1]), key) for key in range(RESPONSES)], sampling, RESPONSES, no_progress
            )
            seconds, count = time.perf_counter() - started, prompt.usage.moved_bytes - before
            moved[span.visible_tokens] = count
            replayed = prompt.replay([response.ids for response in responses]).logprobs
            gaps = (replayed - torch.tensor([response.logprobs for response in responses])).abs()
            seen, gap = f"{span.visible_tokens or SPARSE_TOKENS:,}", f"{gaps.mean():.3f}, {gaps.max():.2f}"
            print_row(seen, gib(count), f"{moved[None] / count:.1f}x less", f"{seconds:.1f} s", gap)
    return {f"sparse sampling reads {LEAST_SAVING}x less": moved[None] >= LEAST_SAVING * moved[VISIBLE_TOKENS[0]]}


def main() -> None:
    parts = (sampled_sweep, sparse_sampling)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    require_parts(parts, parser.parse_args().only)


if __name__ == "__main__":
    main()
