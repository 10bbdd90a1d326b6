"""`longstraw dossier` writes the rows and the settings of the built-in agent task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from longstraw.cli.parser import Parser
from longstraw.cli.task_files import require_new, write_rows
from longstraw.errors import UserError, printable
from longstraw.records.output import replacing

SUMMARY = "Write the built-in agent task: find a code in a dossier, with tools to search and to read it."

# Each flag's name, default and help.
_NUMBER_FLAGS = (
    ("sections", 9, "The number of sections in each dossier, each of which has a code."),
    ("train_rows", 400, "The number of rows to train on."),
    ("eval_rows", 64, "The number of held-out rows, which are made from other text."),
    ("demonstrations", 160, "The number of conversations that show how the tools are called."),
    ("seed", 0, "The seed of every random choice."),
)
_FILES = ("train.jsonl", "eval.jsonl", "demonstrations.jsonl", "sft.yaml", "grpo.yaml")


def run(argv: Sequence[str]) -> None:
    arguments = _parser().parse(argv)
    if min(arguments.train_rows, arguments.eval_rows, arguments.demonstrations) < 1:
        raise UserError("train_rows, eval_rows and demonstrations must be at least 1.")
    folder = arguments.folder.expanduser().absolute()
    require_new(folder / name for name in _FILES)

    from longstraw.agents.dossier import CHAT_TEMPLATE, demonstrations, dossier_rows

    shape = (arguments.sections, arguments.seed)
    write_rows(folder / "train.jsonl", dossier_rows("train", arguments.train_rows, *shape))
    write_rows(folder / "eval.jsonl", dossier_rows("eval", arguments.eval_rows, *shape))
    write_rows(folder / "demonstrations.jsonl", demonstrations(arguments.demonstrations, *shape))
    for name, settings in _settings(folder, arguments.model_name).items():
        with replacing(folder / name, durable=False) as partial:
            whole = {**settings, "chat_template_kwargs": {"chat_template": CHAT_TEMPLATE}}
            partial.write_text(yaml.safe_dump(whole, sort_keys=False), encoding="utf-8")
    print(printable(f"Wrote the task to {folder}. Run `longstraw train` on its sft.yaml, and then on its grpo.yaml."))


def _settings(folder: Path, model_name: str) -> dict[str, dict[str, Any]]:
    sft = {
        "objective": "sft",
        "model_name": model_name,
        "train_data": str(folder / "demonstrations.jsonl"),
        "output_dir": str(folder / "sft"),
        "batch_size": 4,
        "learning_rate": 1e-3,
    }
    grpo = {
        "model_name": str(folder / "sft"),
        "environment_factory": "longstraw.agents.dossier:Dossier",
        "train_data": str(folder / "train.jsonl"),
        "eval_data": str(folder / "eval.jsonl"),
        "output_dir": str(folder / "grpo"),
        "reward": "exact_match",
        "num_steps": 12,
        "prompts_per_step": 2,
        "learning_rate": 2e-4,
        "max_completion_length": 192,
        "max_tool_calling_iterations": 2,
    }
    return {"sft.yaml": sft, "grpo.yaml": grpo}


def _parser() -> Parser:
    parser = Parser("dossier", SUMMARY)
    parser.add_argument("folder", type=Path, help="The folder in which to write the rows and the settings.")
    parser.add_argument(
        "--model_name", required=True, help="The model to train, whose tokenizer must have ChatML's tokens."
    )
    parser.add_number_flags(_NUMBER_FLAGS)
    return parser
