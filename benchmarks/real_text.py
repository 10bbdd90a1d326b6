"""Learning on real text, with the recipe of `examples/recipes/extractive_qa.py`.

`example` runs it as it stands. `gradients` runs it with the exact and the detached gradient side by side, on one thread
each, and `--detached_steps` must give both the same time. Finished runs in `--folder` are kept.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness.command import print_row, require
from longstraw.data.rows import Rows
from longstraw.evaluate.statistics import Estimate, estimate
from longstraw.records.lines import read_lines

EXAMPLE = Path(__file__).parents[1] / "examples/recipes/extractive_qa.py"
SEEDS = 3
SMOOTHED_STEPS = 8
COLOURS = {"base": "grey", "exact": "tab:blue", "detached": "tab:orange"}


def run_example(data: Path, run: Path, *flags: object) -> Path:
    if not (run / "seconds.json").exists():
        started = time.monotonic()
        command = [sys.executable, EXAMPLE, data, "--output_dir", run, *flags]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        (run / "seconds.json").write_text(json.dumps(time.monotonic() - started))
    return run


def metric(run: Path, name: str) -> list[float]:
    return [line[name] for line in read_lines(run / "metrics.jsonl")]


def held_out_f1(run: Path, checkpoint: str = "final") -> np.ndarray:
    lines = map(json.loads, max(run.glob("evals/*/generations.jsonl")).read_bytes().splitlines())
    by_row = {line["row"]: line["reward"] for line in lines if line["checkpoint"] == checkpoint}
    return np.array([by_row[row] for row in sorted(by_row)])


def as_text(found: Estimate, sign: str = "") -> str:
    return f"{found.mean:{sign}.3f} ({found.low:{sign}.3f} to {found.high:{sign}.3f})"


def plot(runs: dict[str, list[Path]], scores: dict[str, list[np.ndarray]], articles: list[int], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    curves, ends = figure.subplots(1, 2, width_ratios=(2, 1), sharey=True)
    for gradient, own in runs.items():
        for seed, run in enumerate(own):
            smoothed = np.convolve(metric(run, "rewards/f1/mean"), np.ones(SMOOTHED_STEPS) / SMOOTHED_STEPS, "valid")
            minutes = np.cumsum(metric(run, "time/step"))[SMOOTHED_STEPS - 1 :] / 60
            curves.plot(minutes, smoothed, color=COLOURS[gradient], label=None if seed else gradient)
    curves.set(title=f"Sampled answers, mean of the last {SMOOTHED_STEPS} steps", xlabel="Minutes of training")
    curves.set(ylabel="F1", ylim=(0, None))
    curves.legend()
    for place, (name, own) in enumerate(scores.items()):
        found = estimate(np.mean(own, axis=0).tolist(), articles)
        errors = [[found.mean - found.low], [found.high - found.mean]]
        ends.errorbar(place, found.mean, errors, fmt="s", capsize=4, color=COLOURS[name])
        ends.plot([place + 0.18] * len(own), np.mean(own, axis=1), ".", color=COLOURS[name])
    ends.set(title="Held-out articles, greedy", xticks=range(len(scores)), xticklabels=list(scores), xlim=(-0.5, 2.5))
    ends.autoscale(axis="y")
    ends.set_ylim(bottom=0)
    figure.savefig(path, dpi=110)


def check_example(data: Path, folder: Path) -> None:
    run = run_example(data, folder / "example")
    before, after = (held_out_f1(run, checkpoint).mean() for checkpoint in ("base", "final"))
    minutes = json.loads((run / "seconds.json").read_text()) / 60
    print(f"F1 went from {before:.3f} to {after:.3f}. With the scoring of both models, that took {minutes:.1f} min.")
    require({"the example doubles F1": after >= 2 * before, "it takes at most 15 minutes": minutes <= 15})


def run_both_gradients(data: Path, folder: Path, detached_steps: int) -> dict[str, list[Path]]:
    """Return each gradient's runs, by seed. Only the first exact one scores the base model."""
    os.environ["OMP_NUM_THREADS"] = "1"

    def run_seeds(gradient: str, *flags: object) -> list[Path]:
        runs = []
        for seed in range(SEEDS):
            own = ["--gradient", gradient, "--seed", seed, *flags]
            if seed or gradient != "exact":
                own.append("--without_base")
            runs.append(run_example(data, folder / f"{gradient}-{seed}", *own))
        return runs

    with ThreadPoolExecutor(2) as pool:
        exact = pool.submit(run_seeds, "exact")
        detached = pool.submit(run_seeds, "detached", "--num_steps", detached_steps)
    return {"exact": exact.result(), "detached": detached.result()}


def compare_gradients(data: Path, folder: Path, detached_steps: int) -> None:
    runs = run_both_gradients(data, folder, detached_steps)
    first = runs["exact"][0]
    articles = Rows(str(first / "data/held-out.jsonl"), "eval_data").fingerprints.documents().tolist()
    scores = {"base": [held_out_f1(first, "base")]} | {name: list(map(held_out_f1, own)) for name, own in runs.items()}
    means = {name: np.mean(own, axis=0) for name, own in scores.items()}
    print_row("Model", "Steps", "Training, by seed", "F1, by seed", "F1 (95% interval)", header=True)
    for name, own in scores.items():
        seconds = ", ".join(f"{sum(metric(run, 'time/step')):.0f} s" for run in runs.get(name, ()))
        steps = len(metric(runs[name][0], "step")) if name in runs else 0
        by_seed = ", ".join(f"{each.mean():.3f}" for each in own)
        print_row(name, steps, seconds, by_seed, as_text(estimate(means[name].tolist(), articles)))
    by_articles = estimate((means["exact"] - means["detached"]).tolist(), articles)
    differences = [fmean(exact - detached) for exact, detached in zip(scores["exact"], scores["detached"], strict=True)]
    print(f"\nExact less detached: {as_text(by_articles, '+')} over {len(set(articles))} articles")
    print(f"The same over seeds: {as_text(estimate(differences, range(SEEDS)), '+')}")
    plot(runs, scores, articles, folder / "real-text.png")
    exact_time, detached_time = (sum(sum(metric(run, "time/step")) for run in own) for own in runs.values())
    require({"both gradients get the same time, to a tenth": abs(detached_time / exact_time - 1) <= 0.1})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("example", "gradients"))
    parser.add_argument("data", type=Path, help="XQuAD's English articles, in L-Eval's layout.")
    parser.add_argument("--folder", type=Path, default=Path("runs/real-text"))
    parser.add_argument("--detached_steps", type=int, default=63)
    arguments = parser.parse_args()
    if arguments.part == "example":
        check_example(arguments.data, arguments.folder)
    else:
        compare_gradients(arguments.data, arguments.folder, arguments.detached_steps)


if __name__ == "__main__":
    main()
