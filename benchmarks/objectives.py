"""Whether pretraining, mlm and diffusion learn, in short runs of the command."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import numpy as np
from PIL import Image

from benchmarks.harness import shapes
from benchmarks.harness.command import Run, print_row, read_lines, require_parts, train_on

EXAMPLES = Path(__file__).parents[1] / "examples"
MANUAL = [{"text": text} for text in topics.values()]  # Python's reference manual
UNET = {
    "sample_size": shapes.SIZE,
    "in_channels": 3,
    "out_channels": 3,
    "block_out_channels": [16, 32],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "cross_attention_dim": 384,
}
LEAST_FOLLOWED = 0.8


def _falls(name: str, run: Run) -> dict[str, bool]:
    first, *_, last = (line["loss"] for line in read_lines(run.folder / "evals.jsonl"))
    print_row("Run", "Steps", "Held-out loss: before, after", "Time of the steps", header=True)
    print_row(name, len(run.steps), f"{first:.3f}, {last:.3f}", f"{sum(step['time/step'] for step in run.steps):.0f} s")
    return {f"{name} lowers the held-out loss": last < first}


def minimind() -> dict[str, bool]:
    short = {"batch_size": 2, "gradient_accumulation_steps": 2, "num_steps": 10, "eval_fraction": 0.03}
    names = ("minimind.yaml", "minimind-moe.yaml")
    return {k: v for name in names for k, v in _falls(name, train_on(MANUAL, short, str(EXAMPLES / name))).items()}


def mlm() -> dict[str, bool]:
    settings = {"objective": "mlm", "model_name": "distilbert/distilbert-base-uncased", "max_context_length": 128}
    return _falls(
        "distilbert", train_on(MANUAL, settings | {"num_steps": 20, "learning_rate": 5e-5, "eval_fraction": 0.05})
    )


def diffusion() -> dict[str, bool]:
    settings = {"objective": "diffusion", "init": "random", "config_overrides": UNET, "max_context_length": 6}
    settings |= {"text_encoder_name": "sentence-transformers/all-MiniLM-L6-v2", "batch_size": 32, "num_steps": 600}
    settings |= {"learning_rate": 3e-3, "lr_scheduler_type": "cosine", "warmup_steps": 20, "eval_fraction": 0.1}
    settings |= {"sample_prompts": list(map(shapes.caption, shapes.KINDS)), "sample_steps": 200}
    with tempfile.TemporaryDirectory() as folder:
        run = train_on(shapes.write_rows(Path(folder), 900), settings)
    targets = _falls("shapes", run)
    print()
    print_row("Step", "Samples", "Of the caption's colour", "Of its shape", "Of both", header=True)
    for line in read_lines(run.folder / "samples.jsonl"):
        grid = np.array(Image.open(run.folder / line["image"])).reshape(
            len(shapes.KINDS), shapes.SIZE, -1, shapes.SIZE, 3
        )
        rows = zip(shapes.KINDS, grid.swapaxes(1, 2), strict=True)
        pairs = [(wanted, found) for wanted, pictures in rows for found in shapes.kinds_of(pictures)]
        rates = [fmean(a[part] == b[part] for a, b in pairs) for part in (0, 1, slice(None))]
        print_row(line["step"], len(pairs), *(f"{rate:.0%}" for rate in rates))
    return targets | {"the samples follow their captions": rates[-1] >= LEAST_FOLLOWED}


def main() -> None:
    parts = (minimind, mlm, diffusion)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    require_parts(parts, parser.parse_args().only)


if __name__ == "__main__":
    main()
