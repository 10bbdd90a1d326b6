"""`longstraw status` reports on a live or ended run from the files in its folder."""

from collections.abc import Sequence

from longstraw.cli.output import print_result
from longstraw.cli.parser import Parser
from longstraw.records.status import run_status

SUMMARY = "Show what a run is doing or how it ended, and where its time went."


def run(argv: Sequence[str]) -> None:
    parser = Parser("status", SUMMARY)
    parser.add_argument("run", metavar="RUN", help="The run's folder.")
    parser.add_json_flag()
    arguments = parser.parse(argv)
    status = run_status(arguments.run)
    print_result(status, arguments.json)
