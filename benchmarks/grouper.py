"""Read, replay and sweep beside one forward and backward pass with the prefix-grouper package.

That package also computes a shared prompt once, but in one graph. Each run is a new process, and they take turns.
"""

import argparse
import json
import time
from statistics import median
from typing import Any

from benchmarks.harness.command import GIB, Case, english, gib, print_row, require_parts
from benchmarks.harness.process import measure
from benchmarks.harness.steps import LORA_RANK, MODEL, RESPONSES, WORKS

WORK, REPEATS, BUDGET = WORKS["reference"], 3, 4 * GIB
LEAST_SPEEDUP, LEAST_LENGTH_RATIO = 1.2, 8
LENGTH_STEP = 128


def _attention(module: Any, q: Any, k: Any, v: Any, _padding: Any, scaling: float, **_: Any) -> tuple[Any, None]:
    """The package expects flash-attn, whose causal mask is aligned at the last key. Nothing here is padded."""
    import torch

    queries, keys = q.size(2), k.size(2)
    mask = None if queries == keys else torch.ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2), None


def _by_grouper(model: Any, prompt: Any, responses: Any) -> Any:
    import torch
    from prefix_grouper import PrefixGrouper
    from prefix_grouper.utils.register_transformers import register_attention
    from transformers import AttentionInterface

    register_attention()
    AttentionInterface.register("last_key_causal", _attention)
    model.set_attn_implementation("prefix_grouper_attention")
    # The prompt's last token heads each response, so that only the responses' logits are needed.
    prefix, suffixes = prompt[None, :-1], torch.cat([prompt[-1:].expand(len(responses), 1), responses[:, :-1]], 1)
    masks = torch.ones_like(prefix), torch.ones_like(suffixes)
    grouper = PrefixGrouper.from_ungrouped_masks(*masks, group_sizes=len(responses), device=prompt.device)
    own_positions = torch.arange(prefix.size(1), prefix.size(1) + suffixes.size(1)).repeat(len(responses))
    logits = model(
        input_ids=grouper.concat_input(prefix, masks[0], suffixes, masks[1]),
        position_ids=torch.cat([torch.arange(prefix.size(1)), own_positions])[None],
        use_cache=False,
        logits_to_keep=suffixes.numel(),
        prefix_grouper=grouper,
        prefix_grouper_attn_func="last_key_causal",
    ).logits.view(*responses.shape, -1)
    return logits.float().log_softmax(-1).gather(2, responses.unsqueeze(2)).squeeze(2)


def one_run(method: str, tokens: int) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import longstraw
    from longstraw.engine.verify.admission import attach
    from longstraw.models.devices import choose_dtype
    from longstraw.models.targets import add_lora

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=choose_dtype("auto", torch.device("cpu")))
    model = add_lora(model, LORA_RANK, 2 * LORA_RANK, False)
    attach(model)
    after = RESPONSES * WORK.response_tokens
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(english(tokens + after), verbose=False).input_ids)
    prompt, responses = ids[:tokens], ids[tokens : tokens + after].view(RESPONSES, -1)
    advantages = torch.linspace(-1, 1, RESPONSES)
    started = time.perf_counter()
    if method == "longstraw":
        with longstraw.read(model, prompt, kept_tokens=tokens) as read:
            (read.replay(list(responses)).logprobs.sum(1) @ advantages).backward()
            read.backward()
    else:
        (_by_grouper(model, prompt, responses).sum(1) @ advantages).backward()
    seconds = time.perf_counter() - started
    norms = [weight.grad.norm() for weight in model.parameters() if weight.requires_grad]
    return {"seconds": seconds, "grad_norm": torch.stack(norms).norm().item()}


def speed() -> dict[str, bool]:
    runs = {"longstraw": [], "prefix-grouper": []}
    for _ in range(REPEATS):
        for method, found in runs.items():
            found.append(measure("benchmarks.grouper", "--one", method, str(WORK.document_tokens)))
    print_row("", "Time, median (range)", "Peak memory", "Gradient's norm", header=True)
    for method, found in runs.items():
        times = sorted(run["seconds"] for run in found)
        spread = f"{median(times):.1f} s ({times[0]:.1f} to {times[-1]:.1f})"
        print_row(method, spread, gib(max(run["peak_bytes"] for run in found)), f"{found[0]['grad_norm']:.2f}")
    ours, theirs = runs.values()
    assert abs(ours[0]["grad_norm"] / theirs[0]["grad_norm"] - 1) < 0.03, "the two gradients differ"
    ratios = sorted(b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True))
    print(f"\nlongstraw is {median(ratios):.2f}x as fast ({ratios[0]:.2f} to {ratios[-1]:.2f}).")
    return {f"it is {LEAST_SPEEDUP}x as fast": median(ratios) >= LEAST_SPEEDUP}


def length() -> dict[str, bool]:
    def peak(tokens: int) -> int:
        return measure("benchmarks.grouper", "--one", "prefix-grouper", str(tokens))["peak_bytes"]

    longest = 4 * LENGTH_STEP
    assert peak(longest) < BUDGET
    for step in (4 * LENGTH_STEP, LENGTH_STEP):
        while peak(longest + step) < BUDGET:
            longest += step
    tokens = LEAST_LENGTH_RATIO * (longest + LENGTH_STEP)
    run = Case("SmolLM2-135M", tokens, WORK.response_tokens, {"memory_budget": f"{BUDGET}B"}).train()
    print(f"In {gib(BUDGET)} prefix-grouper fits {longest:,} tokens, and not {longest + LENGTH_STEP:,}.")
    print(f"longstraw takes a whole step on {tokens:,} in {gib(run.peak_bytes)} and {run.seconds:.0f} s.")
    return {f"it fits {LEAST_LENGTH_RATIO}x the length": run.peak_bytes < BUDGET}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "length"])
    parser.add_argument("--one", nargs=2, metavar=("METHOD", "TOKENS"), help="Make one run, in this process.")
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(one_run(arguments.one[0], int(arguments.one[1]))))
    else:
        require_parts((speed, length), arguments.only)


if __name__ == "__main__":
    main()
