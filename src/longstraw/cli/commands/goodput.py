"""`longstraw goodput`."""

import json
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from longstraw.cli.parser import Parser
from longstraw.config.units import DAY, YEAR, parse_duration
from longstraw.errors import UserError, brief, printable

SUMMARY = "Find the best time between checkpoints, and the share of time that stays useful."

_SOURCES = ("mtbf", "device_mtbf", "failures", "failure_report")
_USUAL_DAYS = 30.0


def run(argv: Sequence[str]) -> None:
    arguments = _parser().parse(argv)

    from longstraw.plan.goodput.failures import read_failures
    from longstraw.plan.goodput.model import MOST_FAILURES, Checkpointing, young_daly_interval
    from longstraw.plan.goodput.report import GoodputReport

    given = [name for name in _SOURCES if getattr(arguments, name) is not None]
    if arguments.goodput and not arguments.mfu:
        raise UserError("--goodput is only multiplied with --mfu. Give that too.")
    if arguments.goodput and not given:
        mfu, goodput = arguments.mfu, arguments.goodput
        found = {"mfu": mfu, "goodput": goodput, "effective_mfu": mfu * goodput}
        print(
            json.dumps(found) if arguments.json else f"MFU x goodput  {mfu:.1%} x {goodput:.1%} = {mfu * goodput:.1%}"
        )
        return
    if len(given) != 1:
        raise UserError(
            "Give the failures in one way: --mtbf, --device_mtbf with --devices, or --failures or --failure_report "
            "with --days."
        )
    causes = read_failures(arguments.failure_report) if arguments.failure_report else {}
    mtbf, days = _mtbf(arguments, arguments.failures or sum(causes.values())), arguments.days or _USUAL_DAYS
    if days * DAY / (mtbf + arguments.restart_time) > MOST_FAILURES:
        raise UserError(
            f"That is over {MOST_FAILURES:,} failures in {days:g} days, the most to simulate. Lower --days."
        )
    interval = arguments.interval or young_daly_interval(mtbf, arguments.checkpoint_time)
    case = Checkpointing(mtbf, arguments.checkpoint_time, arguments.restart_time, interval)
    report = GoodputReport(case, days, arguments.seed, arguments.devices, arguments.mfu, arguments.goodput, causes)
    print(json.dumps(report.as_dict()) if arguments.json else printable(str(report)))


def _parser() -> Parser:
    parser, time = Parser("goodput", SUMMARY), _within(parse_duration, 1e-3, 1e6 * YEAR, "from 0.001s to 1000000y")
    count, share = (
        _within(int, 1, 1e9, "a whole number from 1"),
        _within(_share, 1e-9, 1, "a share such as 0.46 or 46%"),
    )
    flags: list[tuple[str, Callable[[str], Any], str | None, str]] = [
        ("mtbf", time, None, "The mean time between the job's failures, such as 3.1h."),
        ("devices", count, None, "How many devices the job has."),
        ("device_mtbf", time, None, "The mean time between one device's failures, such as 5.8y."),
        ("failures", count, None, "How many failures there were in --days."),
        ("failure_report", Path, None, "A table of the failures in --days, with the columns cause and count."),
        ("days", _within(float, 1e-3, 1e5, "from 0.001 to 100000"), None, "Days to simulate. Default: 30."),
        ("checkpoint_time", time, "1m", "The time that a checkpoint takes from training."),
        ("restart_time", _within(parse_duration, 0, YEAR, "up to 1y"), "10m", "From a failure until training goes on."),
        ("interval", time, None, "Training time between checkpoints. Default: the Young-Daly interval."),
        ("mfu", share, None, "The model FLOPs utilisation while training, to multiply by the goodput."),
        ("goodput", share, None, "A measured goodput to multiply it by."),
        ("seed", _within(int, 0, 2**32 - 1, "a whole number from 0"), "0", "Of the simulation."),
    ]
    for name, kind, default, meaning in flags:
        text = meaning + (f" Default: {default}." if default else "")
        parser.add_argument(f"--{name}", type=kind, default=default, metavar="VALUE", help=text)
    parser.add_json_flag()
    return parser


def _mtbf(arguments: Namespace, failures: int) -> float:
    if arguments.device_mtbf and not arguments.devices:
        raise UserError("--device_mtbf needs --devices.")
    if failures and not arguments.days:
        raise UserError("Give the days in which those failures came, with --days.")
    return arguments.mtbf or (
        arguments.days * DAY / failures if failures else arguments.device_mtbf / arguments.devices
    )


def _share(text: str) -> float:
    return float(text.rstrip().removesuffix("%")) / (100 if "%" in text else 1)


def _within(parse: Callable[[str], float], least: float, most: float, wanted: str) -> Callable[[str], float]:
    def checked(text: str) -> float:
        try:
            if least <= (value := parse(text)) <= most:
                return value
        except ValueError as error:
            if parse is parse_duration:
                raise ArgumentTypeError(f"{brief(text)} will not do; {error}") from None
        raise ArgumentTypeError(f"{brief(text)} will not do; it should be {wanted}")

    return checked
