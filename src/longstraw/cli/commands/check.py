"""`longstraw check`."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from longstraw.cli.settings import SettingsParser, settings_from
from longstraw.errors import UserError, printable

SUMMARY = "Check the machine, the data, the rewards and the fit. Loads no weights."


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("check", SUMMARY)
    parser.add_json_flag()
    arguments = parser.parse(argv)
    config = settings_from(arguments)

    from longstraw.train.check.run import check_run

    with redirect_stdout(sys.stderr):  # what a reward prints is not part of the result
        found = check_run(config)
    print(json.dumps(found.as_dict()) if arguments.json else printable(str(found)))
    if found.problems:
        raise UserError(" ".join(found.problems))
