"""Peak memory against the prompt's length, for longstraw and for TRL, as a table and a plot."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.harness.command import GIB, Case, english, gib, model_name, print_row
from benchmarks.harness.process import measure
from benchmarks.harness.steps import trl_step

MODEL, RESPONSE_TOKENS = "hybrid-4", 32
OUR_LENGTHS = (2**10, 2**12, 2**14, 2**16, 2**18, 2**20)
TRL_STOPS_PAST = 4 * GIB  # its length doubles until it has taken this much; a doubling can take four times the memory


def trl_in_this_process(model: str, tokens: int) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.decode(tokenizer(english(tokens), verbose=False).input_ids[:tokens])
    with tempfile.TemporaryDirectory() as folder:
        step = trl_step(model, prompt, RESPONSE_TOKENS, True, "cpu", "float32", 1, Path(folder))
    assert step.prompt_tokens == tokens and step.grad_norm > 0
    print(json.dumps({"seconds": step.seconds}))


def trl_peaks() -> dict[int, int]:
    peaks, tokens = {}, OUR_LENGTHS[0]
    while max(peaks.values(), default=0) < TRL_STOPS_PAST:
        peaks[tokens] = measure("benchmarks.lengths", "--trl", model_name(MODEL), str(tokens))["peak_bytes"]
        tokens *= 2
    return peaks


def our_peaks() -> dict[int, int]:
    settings = {"memory_budget": "2GiB", "capsule_ratio": 0.003, "dtype": "float32"}
    return {tokens: Case(MODEL, tokens, RESPONSE_TOKENS, settings).train().peak_bytes for tokens in OUR_LENGTHS}


def plot(peaks: dict[str, dict[int, int]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    for (name, points), colour in zip(peaks.items(), ("#0b6e99", "#c2571a"), strict=True):
        sizes = [count / GIB for count in points.values()]
        axes.plot(list(points), sizes, marker="o", color=colour)
        label = f"{name}: {sizes[-1]:.1f} GiB"
        axes.annotate(label, (max(points), sizes[-1]), (-8, 8), textcoords="offset points", color=colour, ha="right")
    axes.set(xscale="log", xlabel="Prompt tokens", ylabel="Peak memory (GiB)", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.set_title("One GRPO step of a 4-layer hybrid, with 8 responses, on a CPU", fontsize=10)
    axes.set_xticks(OUR_LENGTHS, [f"{tokens:,}" for tokens in OUR_LENGTHS])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    parser.add_argument("--trl", nargs=2, metavar=("MODEL", "TOKENS"), help="Make one run of TRL, in this process.")
    arguments = parser.parse_args()
    if arguments.trl:
        trl_in_this_process(arguments.trl[0], int(arguments.trl[1]))
        return
    theirs = trl_peaks()
    peaks = {"longstraw": our_peaks(), "TRL": theirs}
    print_row("Prompt tokens", *peaks, header=True)
    for tokens in sorted({*OUR_LENGTHS, *theirs}):
        print_row(f"{tokens:,}", *(gib(found[tokens]) if tokens in found else "" for found in peaks.values()))
    if arguments.plot:
        plot(peaks, arguments.plot)


if __name__ == "__main__":
    main()
