"""`longstraw stop`."""

from collections.abc import Sequence

from longstraw.cli.parser import Parser
from longstraw.errors import printable
from longstraw.records.status import run_status, stop_run

SUMMARY = "Have a run save its last whole step and exit."


def run(argv: Sequence[str]) -> None:
    parser = Parser("stop", SUMMARY)
    parser.add_argument("run", metavar="RUN", help="Its folder.")
    folder = parser.parse(argv).run
    was_alive, status = run_status(folder).is_alive, stop_run(folder)
    saved = "It has no checkpoint" if status.checkpoint is None else f"Its last checkpoint is step {status.checkpoint}"
    ended = "has stopped" if was_alive else f"is not running ({status.status})"
    print(printable(f"{status.folder} {ended}. {saved}."))
