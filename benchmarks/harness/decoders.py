"""The time of one decoded token in all rows, by one decoder. Run as a process of its own, it prints a line of JSON."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

import longstraw
from benchmarks.harness.steps import LORA_RANK, MODEL, RESPONSES
from longstraw.compat.packed_linear import pack_weight, packed_linear
from longstraw.models.targets import add_lora


def by_longstraw(model: Any, ids: list[int], tokens: int) -> float:
    """It includes merging and packing the weights, and compiling the kernel."""
    with longstraw.read(add_lora(model, LORA_RANK, 2 * LORA_RANK, False), ids, gradient="detached") as prompt:
        started = time.perf_counter()
        prompt.sample(RESPONSES, tokens, min_new_tokens=tokens, seed=0)
        return (time.perf_counter() - started) / tokens


def by_transformers(model: Any, ids: list[int], tokens: int) -> float:
    """It is timed from when every row has its first token, and so leaves out the prompt."""
    generation = GenerationConfig(max_new_tokens=tokens, do_sample=True, top_k=0, eos_token_id=-1)
    batching = ContinuousBatchingConfig(max_memory_percent=0.3, max_batch_tokens=len(ids))
    outputs = model.generate_batch([ids] * RESPONSES, generation, batching, record_timestamps=True).values()
    assert all(len(output.generated_tokens) == tokens for output in outputs)
    started = max(output.timestamps[0] for output in outputs)
    return (max(output.timestamps[-1] for output in outputs) - started) / (tokens - 1)


@torch.no_grad()
def floor(model: Any, ids: list[int], tokens: int) -> float:
    """The longer of reading the weights and the state once, and of the FLOPs at the best rate of a matrix product."""
    plan, parameters = longstraw.layer_plan(model), sum(weight.numel() for weight in model.parameters())
    state_tokens = len(ids) + RESPONSES * tokens // 2
    everything = torch.ones(parameters + state_tokens * plan.state_bytes_per_token(1))
    flops_per_pair = sum(layer.pairs.flops for layer in plan.layers)
    flops = RESPONSES * (2 * parameters + flops_per_pair * (len(ids) + tokens // 2))
    square = torch.ones(1024, 1024)
    packed = pack_weight(square, len(square))
    rate = 2 * len(square) ** 3 / _least_seconds(lambda: packed_linear(square, packed, None))
    return max(_least_seconds(everything.sum), flops / rate)


def _least_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(30):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)


def main(side: str, *lengths: str) -> None:
    if side == "threads":
        print(json.dumps({"threads": torch.get_num_threads()}))
        return
    prompt_tokens, tokens = map(int, lengths)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = torch.randint(10, 40_000, (prompt_tokens,), generator=torch.Generator().manual_seed(0)).tolist()
    decode = {"longstraw": by_longstraw, "transformers": by_transformers, "floor": floor}[side]
    print(json.dumps({"seconds": decode(model, ids, tokens)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
