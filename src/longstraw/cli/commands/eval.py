"""`longstraw eval`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from longstraw.cli.settings import SettingsParser, given_settings, settings_from
from longstraw.errors import printable

SUMMARY = "Score a run or a model on eval_data, beside the model that it began from."


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("eval", SUMMARY, takes_model=True)
    parser.add_argument(
        "--base", type=str.lower, choices=["true", "false"], default="true", help="Score that model too."
    )
    parser.add_json_flag()
    arguments = parser.parse(argv)
    settings_from(arguments)  # a mistake is answered before torch is imported

    from longstraw.evaluate.compare import evaluate_run

    settings = given_settings(arguments)
    with redirect_stdout(sys.stderr):  # what a reward prints is not part of the result
        found = evaluate_run(arguments.run_or_model, arguments.checkpoint, base=arguments.base == "true", **settings)
    print(json.dumps(found.as_dict()) if arguments.json else printable(str(found)))
