"""`longstraw export` writes a trained model or its adapter to a folder of its own."""

from collections.abc import Sequence

from longstraw.cli.settings import SettingsParser, given_settings
from longstraw.errors import printable

SUMMARY = "Write a run's model as a folder that stock transformers loads."

_HELP_TEXTS = {
    "model_name": "The base model, for a checkpoint that does not name its own.",
    "dtype": "The floating-point type in which whole weights are written. Default: float32.",
}


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("export", SUMMARY, takes_model=True, help_texts=_HELP_TEXTS)
    parser.add_argument(
        "--to", required=True, metavar="DIR", help="The folder to write to, which must be new or empty."
    )
    parser.add_argument("--merge", action="store_true", help="Merge the adapter into the weights.")
    arguments = parser.parse(argv)
    settings = given_settings(arguments)
    dtype = str(settings.pop("dtype", "auto")).lower().replace("auto", "float32")

    from longstraw.evaluate.export.run import export_run

    export = export_run(
        arguments.run_or_model,
        arguments.to,
        merge=arguments.merge,
        checkpoint=arguments.checkpoint,
        dtype=dtype,
        **settings,
    )
    print(printable(str(export)))
