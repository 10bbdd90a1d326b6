"""`longstraw eval` scores checkpoints on held-out data."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from longstraw.cli.output import print_result
from longstraw.cli.settings import SettingsParser, given_settings, settings_from

SUMMARY = "Score a run or a model on eval_data, beside the model that it began from."

_HELP_TEXTS = {
    "model_name": "The base model, for checkpoints that do not name their own.",
    "train_data": "The data from which eval_fraction holds out the rows to score.",
    "objective": "The objective whose measure scores the model: a reward for grpo, and the loss for the others.",
    "output_dir": "The folder to write to. Unset: the run or the folder of checkpoints, or else runs/.",
}


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("eval", SUMMARY, takes_model=True, help_texts=_HELP_TEXTS)
    parser.add_argument(
        "--base",
        type=str.lower,
        choices=["true", "false"],
        default="true",
        help="Also score the model that training began from. Default: true.",
    )
    parser.add_json_flag()
    arguments = parser.parse(argv)
    settings_from(arguments)  # to report a bad setting before torch is imported

    from longstraw.evaluate.compare import evaluate_run

    settings = given_settings(arguments)
    with_base = arguments.base == "true"
    with redirect_stdout(sys.stderr):  # what a reward prints is not part of the result
        evaluation = evaluate_run(arguments.run_or_model, arguments.checkpoint, base=with_base, **settings)
    print_result(evaluation, arguments.json)
