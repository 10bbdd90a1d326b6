"""`longstraw export`."""

from collections.abc import Sequence

from longstraw.cli.settings import SettingsParser, given_settings
from longstraw.errors import printable

SUMMARY = "Write a run's model as a folder that stock transformers loads."


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("export", SUMMARY, takes_model=True)
    parser.add_argument("--to", required=True, metavar="DIR", help="A new or empty folder.")
    parser.add_argument("--merge", action="store_true", help="Merge the adapter into the weights.")
    arguments = parser.parse(argv)
    settings = given_settings(arguments)
    dtype = str(settings.pop("dtype", "auto")).lower().replace("auto", "float32")

    from longstraw.evaluate.export import export_run

    chosen = {"merge": arguments.merge, "checkpoint": arguments.checkpoint, "dtype": dtype}
    print(printable(str(export_run(arguments.run_or_model, arguments.to, **chosen, **settings))))
