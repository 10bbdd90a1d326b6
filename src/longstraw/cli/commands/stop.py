"""`longstraw stop` asks a live run to stop, and waits until it has."""

from collections.abc import Sequence

from longstraw.cli.parser import Parser
from longstraw.errors import printable
from longstraw.records.status import run_status, stop_run

SUMMARY = "Have a run save its last whole step and exit."


def run(argv: Sequence[str]) -> None:
    parser = Parser("stop", SUMMARY)
    parser.add_argument("run", metavar="RUN", help="The run's folder.")
    folder = parser.parse(argv).run
    was_alive = run_status(folder).is_alive
    status = stop_run(folder)
    ended = "has stopped" if was_alive else f"is not running ({status.status})"
    saved = "It has no checkpoint" if status.checkpoint is None else f"Its last checkpoint is step {status.checkpoint}"
    print(printable(f"{status.folder} {ended}. {saved}."))
