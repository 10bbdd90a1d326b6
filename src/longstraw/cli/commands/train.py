"""`longstraw train` trains a model, in this process or in the background."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from longstraw.cli.imports import permanent_imports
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
    if "output_dir" not in arguments and _is_config_of_run(arguments.config_file):
        _choose_output_dir(config, arguments.config_file.resolve().parent)
    launcher = Launcher.find()
    if launcher and arguments.detach:
        raise UserError(
            "--detach cannot be used under a launcher such as torchrun. Put the launcher in the background."
        )
    if not launcher:  # under one, rank 0 checks it for all ranks
        check_output_dir(config)
    if arguments.detach:
        _train_in_background(config, [argument for argument in argv if argument.lower() != "--detach"])
        return

    with permanent_imports():
        from longstraw.train.trainer import LongStrawTrainer

    result = LongStrawTrainer(config).train()
    if launcher and launcher.rank:
        return
    for measure, when, score in (
        ("reward", "before", result.reward_before),
        ("reward", "after", result.reward_after),
        ("loss", "before", result.loss_before),
        ("loss", "after", result.loss_after),
    ):
        if score is not None:
            print(f"Held-out {measure} {when} training: {score:.3f}")
    print(printable(f"Trained model: {result.output_dir / 'final'}"))


def _is_config_of_run(config_file: Path | None) -> bool:
    """Return whether `config_file` is the `config.yaml` that a run wrote into its folder."""
    return config_file is not None and config_file.name == "config.yaml" and is_run(config_file.resolve().parent)


def _choose_output_dir(config: LongStrawConfig, run: Path) -> None:
    """Set `output_dir` for settings that were read from the folder `run`.

    With `resume` they continue that run, even if it has been moved. Without it they repeat the run in a new folder.
    """
    if config.resume:
        config.output_dir = str(run)
    elif config.output_dir and Path(config.output_dir).expanduser().resolve() == run:
        message = f"{config.output_dir} holds the run that wrote these settings; this one gets a new folder."
        print(printable(message), file=sys.stderr)
        config.output_dir = None


def _train_in_background(config: LongStrawConfig, argv: Sequence[str]) -> None:
    """Run this command again as a detached process, and return once it trains or has finished."""
    with writing(Path("runs")):
        folder = Path(config.output_dir or new_folder(Path("runs"))).expanduser().absolute()
    print(printable(f"Starting. The log is {folder / LOG}"), file=sys.stderr)
    pid = detach(folder, [*argv, f"--output_dir={folder}"])
    if pid:
        name = shlex.quote(str(folder))
        advice = f"Watch it with `longstraw status {name}`, and end it with `longstraw stop {name}`."
        print(printable(f"The run is alive, as process {pid}. {advice}"))
    else:
        print("The run has finished already.")
    for warning in read_heartbeat(folder).get("warnings", ()):
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    print(printable(f"Log: {folder / LOG}"))
