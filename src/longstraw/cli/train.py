"""`longstraw train`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from longstraw.cli.settings import SettingsParser, settings_from
from longstraw.errors import printable

SUMMARY = "Train a model with GRPO."


def run(argv: Sequence[str]) -> None:
    arguments = SettingsParser("train", SUMMARY).parse(argv)
    config = settings_from(arguments)
    if "output_dir" not in arguments and _is_record_of_run(arguments.config_file, config.output_dir):
        print(
            printable(f"{config.output_dir} holds the run that wrote these settings; this one gets a new folder."),
            file=sys.stderr,
        )
        config.output_dir = None

    from longstraw.train.trainer import LongStrawTrainer

    result = LongStrawTrainer(config).train()
    for when, reward in (("before", result.reward_before), ("after", result.reward_after)):
        if reward is not None:
            print(f"Held-out reward {when} training: {reward:.3f}")
    print(printable(f"Trained model: {result.output_dir / 'final'}"))


def _is_record_of_run(config_file: Path | None, output_dir: str | None) -> bool:
    if config_file is None or output_dir is None:
        return False
    folder = Path(output_dir).expanduser().resolve()
    return config_file.resolve() == folder / "config.yaml" and (folder / "run.json").is_file()
