"""`longstraw report`."""

from collections.abc import Sequence

from longstraw.cli.parser import Parser
from longstraw.errors import printable

SUMMARY = "Write one HTML page about one or more runs, live or ended."


def run(argv: Sequence[str]) -> None:
    parser = Parser("report", SUMMARY)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Their folders.")
    parser.add_argument("--to", metavar="FILE", help="Default: report.html, in the folder if there is one run.")
    arguments = parser.parse(argv)

    from longstraw.report.page import write_report

    print(printable(str(write_report(arguments.runs, arguments.to))))
