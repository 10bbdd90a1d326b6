"""`longstraw status`."""

import json
from collections.abc import Sequence

from longstraw.cli.parser import Parser
from longstraw.errors import printable
from longstraw.records.status import run_status

SUMMARY = "Show what a run is doing or how it ended, and where its time went."


def run(argv: Sequence[str]) -> None:
    parser = Parser("status", SUMMARY)
    parser.add_argument("run", metavar="RUN", help="Its folder.")
    parser.add_json_flag()
    arguments = parser.parse(argv)
    status = run_status(arguments.run)
    print(json.dumps(status.as_dict()) if arguments.json else printable(str(status)))
