"""`longstraw check` makes every check that `train` makes before it loads weights, and reports what it finds."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from longstraw.cli.output import print_result
from longstraw.cli.settings import SettingsParser, settings_from
from longstraw.errors import UserError

SUMMARY = "Check the machine, the data, the rewards and the fit. Loads no weights."


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("check", SUMMARY)
    parser.add_json_flag()
    arguments = parser.parse(argv)
    config = settings_from(arguments)

    from longstraw.train.check.run import check_run

    with redirect_stdout(sys.stderr):  # what a reward prints is not part of the result
        findings = check_run(config)
    print_result(findings, arguments.json)
    if findings.problems:
        raise UserError(" ".join(findings.problems))
