"""`longstraw generate` prints a model's answer to one prompt."""

from collections.abc import Sequence
from pathlib import Path

from longstraw.cli.settings import SettingsParser, given_settings
from longstraw.data.tables.text import is_text, read_text
from longstraw.errors import UserError, printable

SUMMARY = "Answer a prompt with a run or a model."

_HELP_TEXTS = {
    "model_name": "The base model, for a checkpoint that does not name its own.",
    "use_chat_template": "Send the prompt through the chat template, as a user's message. Default: true.",
    "temperature": "The sampling temperature. The answer is greedy unless you give one above 0, top_p, top_k or min_p.",
}


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("generate", SUMMARY, takes_model=True, help_texts=_HELP_TEXTS)
    parser.add_argument("--prompt", metavar="TEXT", help="The prompt. With --prompt_file, it follows the file's text.")
    parser.add_argument("--prompt_file", type=Path, metavar="FILE", help="A text file that holds the prompt.")
    arguments = parser.parse(argv)
    prompt = _read_prompt(arguments.prompt_file, arguments.prompt)

    from longstraw.evaluate.generate import generate

    answer = generate(arguments.run_or_model, prompt, arguments.checkpoint, **given_settings(arguments))
    print(printable(answer))


def _read_prompt(file: Path | None, text: str | None) -> str:
    """Return the file's text and then `text`, with a blank line between them if there are both."""
    document = read_text(file.expanduser()) if file else ""
    prompt = "\n\n".join(part for part in (document, text) if part)
    if not prompt or not is_text(prompt):
        raise UserError("There is no text to answer. Give --prompt TEXT or --prompt_file FILE, in UTF-8.")
    return prompt
