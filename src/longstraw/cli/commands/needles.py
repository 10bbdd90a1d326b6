"""`longstraw needles` writes training and held-out rows of a needle-in-a-haystack task."""

from collections.abc import Sequence
from pathlib import Path

from longstraw.cli.parser import Parser
from longstraw.cli.task_files import require_new, write_rows
from longstraw.config.fields import MAX_CONTEXT_LENGTH
from longstraw.data.needles import Split, needle_rows
from longstraw.errors import UserError, printable

SUMMARY = "Write the built-in task: find one of several codes hidden in English text."

# Each flag's name, default and help.
_NUMBER_FLAGS = (
    ("prompt_tokens", 450, "The number of tokens in each prompt."),
    ("num_keys", 4, "The number of codes in each prompt."),
    ("depth", 100, "The codes lie within this percentage of the text, from its start."),
    ("questions", 1, "The number of rows that share each text and ask for different codes."),
    ("train_rows", 200, "The number of rows to train on."),
    ("eval_rows", 50, "The number of held-out rows, which are made from other text."),
    ("seed", 0, "The seed of every random choice."),
)


def run(argv: Sequence[str]) -> None:
    arguments = _parser().parse(argv)
    if min(arguments.train_rows, arguments.eval_rows) < 1:
        raise UserError("train_rows and eval_rows must be at least 1.")
    if arguments.prompt_tokens > MAX_CONTEXT_LENGTH:
        raise UserError(f"prompt_tokens must be at most {MAX_CONTEXT_LENGTH:,}.")
    counts: dict[Split, int] = {"train": arguments.train_rows, "eval": arguments.eval_rows}
    paths = {split: arguments.folder / f"{split}.jsonl" for split in counts}
    require_new(paths.values())

    from longstraw.data.tokens import tokenize
    from longstraw.models.load.loading import load_tokenizer
    from longstraw.models.load.locating import locate

    tokenizer = load_tokenizer(locate(arguments.model_name), trust_remote_code=False)

    def count_tokens(text: str) -> int:
        return len(tokenize(tokenizer, text, add_special_tokens=False))

    text_tokens = arguments.prompt_tokens - tokenizer.num_special_tokens_to_add()
    for split, path in paths.items():
        rows = needle_rows(
            split,
            counts[split],
            text_tokens,
            arguments.num_keys,
            arguments.seed,
            count_tokens,
            arguments.depth,
            arguments.questions,
        )
        write_rows(path, rows)
        print(printable(f"Wrote {counts[split]:,} rows to {path}"))


def _parser() -> Parser:
    parser = Parser("needles", SUMMARY)
    parser.add_argument("folder", type=Path, help="The folder in which to write train.jsonl and eval.jsonl.")
    parser.add_argument("--model_name", required=True, help="The model whose tokenizer measures the prompts.")
    parser.add_number_flags(_NUMBER_FLAGS)
    return parser
