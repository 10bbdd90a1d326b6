"""Teaches SmolLM2-135M to answer questions on articles in a few words, and scores it on articles that it never saw.

    python examples/recipes/extractive_qa.py xquad_en.jsonl

Each line of the file is one article with its questions, in L-Eval's layout: `input`, `instructions` and `outputs`.
docs/benchmarks.md has the result on XQuAD.
"""

import argparse
import re
from pathlib import Path

from longstraw import LongStrawConfig, LongStrawTrainer, evaluate_run

SETTINGS = {
    "model_name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "reward_weights": [1, 0.1, 0.1],
    "max_completion_length": 6,
    "questions_per_document": 6,  # they share one read and one sweep of their article
    "num_generations": 12,
    "length_schedule": {0: 1000},  # the longest articles take twice the time, and teach no more
    "learning_rate": 5e-4,
    "lr_scheduler_type": "linear",
    "num_steps": 40,
}
HELD_OUT_EVERY = 5  # articles
SCORED_TOKENS = 16  # more than in training, so that the base model is not cut off before it comes to its answer


def words(text):
    return re.findall(r"\w+", text.lower())


# The base model begins by repeating the question, which F1 often rewards. These two lead it to try short extracts.
def extracts(completions, context, question):
    """The share of a response's words that are in the article and not in the question."""
    new = set(words(context[0])) - set(words(question[0])) - {"a", "an", "the"}
    responses = [words(completion[-1]["content"]) for completion in completions]
    return [len(new.intersection(response)) / max(1, len(response)) for response in responses]


def ends(completion_ids):
    """Whether a response has some text, and then the model's end token."""
    return [float(len(ids) > 1 and ids[-1] == 2) for ids in completion_ids]


def split(data: Path, folder: Path) -> tuple[Path, Path]:
    """Write the training articles and the held-out ones. Every seed gets the same."""
    articles = [line for line in data.read_bytes().splitlines() if line.strip()]
    folder.mkdir(parents=True, exist_ok=True)
    train, held_out = folder / "train.jsonl", folder / "held-out.jsonl"
    train.write_bytes(b"\n".join(line for number, line in enumerate(articles) if number % HELD_OUT_EVERY))
    held_out.write_bytes(b"\n".join(articles[::HELD_OUT_EVERY]))
    return train, held_out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/extractive-qa"))
    parser.add_argument("--gradient", default="exact")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num_steps", type=int, default=SETTINGS["num_steps"])
    parser.add_argument("--without_base", action="store_true", help="Do not score the base model.")
    arguments = parser.parse_args()

    train, held_out = split(arguments.data, arguments.output_dir / "data")
    given = {name: getattr(arguments, name) for name in ("output_dir", "gradient", "seed", "num_steps")}
    LongStrawTrainer(LongStrawConfig(**SETTINGS | given, resume=True), ["f1", extracts, ends]).train(train)
    scoring = {"eval_data": held_out, "reward": "f1", "max_completion_length": SCORED_TOKENS}
    print(evaluate_run(arguments.output_dir, base=not arguments.without_base, **scoring))


if __name__ == "__main__":
    main()
