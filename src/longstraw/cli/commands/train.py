"""`longstraw train`."""

import shlex
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from longstraw.cli.settings import SettingsParser, settings_from
from longstraw.config.runs import is_run
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, printable
from longstraw.records.launcher import Launcher
from longstraw.records.ledger import read_heartbeat
from longstraw.records.log import LOG
from longstraw.records.output import new_folder, writing
from longstraw.records.output_dir import check_output_dir
from longstraw.records.supervisor import detach

SUMMARY = "Train a model: with GRPO, or by another objective."


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("train", SUMMARY)
    parser.add_argument(
        "--detach", action="store_true", help="Train in the background, and return once that has begun."
    )
    arguments = parser.parse(argv)
    config = settings_from(arguments)
    if "output_dir" not in arguments and _is_in_run(arguments.config_file):
        _choose_folder(config, arguments.config_file.resolve().parent)
    launcher = Launcher.find()
    if launcher and arguments.detach:
        raise UserError(
            "--detach cannot be used under a launcher such as torchrun. Put the launcher in the background."
        )
    if not launcher:  # under one, the leader checks it for all
        check_output_dir(config)
    if arguments.detach:
        _in_background(config, [argument for argument in argv if argument.lower() != "--detach"])
        return

    from longstraw.train.trainer import LongStrawTrainer

    result = LongStrawTrainer(config).train()
    if launcher and launcher.rank:
        return
    for measure, when in product(("reward", "loss"), ("before", "after")):
        if (score := getattr(result, f"{measure}_{when}")) is not None:
            print(f"Held-out {measure} {when} training: {score:.3f}")
    print(printable(f"Trained model: {result.output_dir / 'final'}"))


def _is_in_run(config_file: Path | None) -> bool:
    return config_file is not None and config_file.name == "config.yaml" and is_run(config_file.resolve().parent)


def _choose_folder(config: LongStrawConfig, run: Path) -> None:
    """A run's own settings resume it, wherever it now is, or else repeat it in a new folder."""
    if config.resume:
        config.output_dir = str(run)
    elif config.output_dir and Path(config.output_dir).expanduser().resolve() == run:
        message = f"{config.output_dir} holds the run that wrote these settings; this one gets a new folder."
        print(printable(message), file=sys.stderr)
        config.output_dir = None


def _in_background(config: LongStrawConfig, argv: Sequence[str]) -> None:
    with writing(Path("runs")):
        folder = Path(config.output_dir or new_folder(Path("runs"))).expanduser().absolute()
    print(printable(f"Starting. The log is {folder / LOG}"), file=sys.stderr)
    pid, name = detach(folder, [*argv, f"--output_dir={folder}"]), shlex.quote(str(folder))
    watch = f"Watch it with `longstraw status {name}`, and end it with `longstraw stop {name}`."
    print(printable(f"The run is alive, as process {pid}. {watch}" if pid else "The run has finished already."))
    for warning in read_heartbeat(folder).get("warnings", ()):
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    print(printable(f"Log: {folder / LOG}"))
