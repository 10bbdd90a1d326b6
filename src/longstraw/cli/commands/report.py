"""`longstraw report` writes an HTML page about runs, and prints its path."""

from collections.abc import Sequence

from longstraw.cli.parser import Parser
from longstraw.errors import printable

SUMMARY = "Write one HTML page about one or more runs, live or ended."


def run(argv: Sequence[str]) -> None:
    parser = Parser("report", SUMMARY)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="The runs' folders.")
    parser.add_argument(
        "--to", metavar="FILE", help="The file to write. Default: report.html, which for one run is in its folder."
    )
    arguments = parser.parse(argv)

    from longstraw.report.page import write_report

    print(printable(str(write_report(arguments.runs, arguments.to))))
