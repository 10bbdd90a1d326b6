"""`longstraw generate`."""

from collections.abc import Sequence
from pathlib import Path

from longstraw.cli.settings import SettingsParser, given_settings
from longstraw.data.tables.text import is_text, read_text
from longstraw.errors import UserError, printable

SUMMARY = "Answer a prompt with a run or a model."


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("generate", SUMMARY, takes_model=True)
    parser.add_argument("--prompt", metavar="TEXT", help="The prompt; with a file too, what follows that.")
    parser.add_argument("--prompt_file", type=Path, metavar="FILE", help="A text file that holds the prompt.")
    arguments = parser.parse(argv)
    document = read_text(arguments.prompt_file.expanduser()) if arguments.prompt_file else ""
    prompt = "\n\n".join(part for part in (document, arguments.prompt) if part)
    if not prompt or not is_text(prompt):
        raise UserError("There is no text to answer. Give --prompt TEXT or --prompt_file FILE, in UTF-8.")

    from longstraw.evaluate.generate import generate

    print(printable(generate(arguments.run_or_model, prompt, arguments.checkpoint, **given_settings(arguments))))
