"""`longstraw goodput` simulates a job that fails at random and restarts from its last checkpoint."""

import json
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from longstraw.cli.output import print_result
from longstraw.cli.parser import Parser
from longstraw.config.units import DAY, YEAR, parse_duration
from longstraw.errors import UserError, brief

SUMMARY = "Find the best time between checkpoints, and the share of time that stays useful."

# The flags that can give the rate of failures. Exactly one of them is needed.
_FAILURE_FLAGS = ("mtbf", "device_mtbf", "failures", "failure_report")
_DEFAULT_DAYS = 30.0


def run(argv: Sequence[str]) -> None:
    arguments = _parser().parse(argv)

    from longstraw.plan.goodput.failures import read_failures
    from longstraw.plan.goodput.model import MOST_FAILURES, Checkpointing, young_daly_interval
    from longstraw.plan.goodput.report import GoodputReport

    failure_flags = [name for name in _FAILURE_FLAGS if getattr(arguments, name) is not None]
    if arguments.goodput and not arguments.mfu:
        raise UserError("--goodput is only multiplied with --mfu. Give that too.")
    if arguments.goodput and not failure_flags:
        _print_effective_mfu(arguments.mfu, arguments.goodput, arguments.json)
        return
    if len(failure_flags) != 1:
        raise UserError(
            "Give the failures in one way: --mtbf, --device_mtbf with --devices, or --failures or --failure_report "
            "with --days."
        )
    causes = read_failures(arguments.failure_report) if arguments.failure_report else {}
    mtbf = _job_mtbf(arguments, arguments.failures or sum(causes.values()))
    days = arguments.days or _DEFAULT_DAYS
    if days * DAY / (mtbf + arguments.restart_time) > MOST_FAILURES:
        raise UserError(
            f"That is over {MOST_FAILURES:,} failures in {days:g} days, the most to simulate. Lower --days."
        )
    interval = arguments.interval or young_daly_interval(mtbf, arguments.checkpoint_time)
    case = Checkpointing(mtbf, arguments.checkpoint_time, arguments.restart_time, interval)
    report = GoodputReport(
        case,
        days,
        arguments.seed,
        arguments.devices,
        arguments.mfu,
        arguments.goodput,
        causes,
        arguments.step_time,
        arguments.snapshot_time,
    )
    print_result(report, arguments.json)


def _print_effective_mfu(mfu: float, goodput: float, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"mfu": mfu, "goodput": goodput, "effective_mfu": mfu * goodput}))
    else:
        print(f"MFU x goodput  {mfu:.1%} x {goodput:.1%} = {mfu * goodput:.1%}")


def _job_mtbf(arguments: Namespace, failures: int) -> float:
    """Return the whole job's mean time between failures, in seconds. `failures` is 0 if none were counted."""
    if arguments.device_mtbf and not arguments.devices:
        raise UserError("--device_mtbf needs --devices.")
    if failures and not arguments.days:
        raise UserError("Give the days in which those failures came, with --days.")
    if arguments.mtbf:
        return arguments.mtbf
    if failures:
        return arguments.days * DAY / failures
    return arguments.device_mtbf / arguments.devices


def _parser() -> Parser:
    time = _in_range(parse_duration, 1e-3, 1e6 * YEAR, "from 0.001s to 1000000y")
    time_or_zero = _in_range(parse_duration, 0, YEAR, "up to 1y")
    count = _in_range(int, 1, 1e9, "a whole number from 1")
    share = _in_range(_parse_share, 1e-9, 1, "a share such as 0.46 or 46%")
    days = _in_range(float, 1e-3, 1e5, "from 0.001 to 100000")
    seed = _in_range(int, 0, 2**32 - 1, "a whole number from 0")
    # Each flag's name, type, default and help.
    flags: list[tuple[str, Callable[[str], Any], str | None, str]] = [
        ("mtbf", time, None, "The mean time between the job's failures, such as 3.1h."),
        ("devices", count, None, "The number of devices in the job."),
        ("device_mtbf", time, None, "The mean time between one device's failures, such as 5.8y."),
        ("failures", count, None, "The number of failures that there were in --days."),
        ("failure_report", Path, None, "A table of the failures in --days, with the columns cause and count."),
        ("days", days, None, "The number of days to simulate, and in which any failures were counted. Default: 30."),
        ("checkpoint_time", time, "1m", "The time that a checkpoint takes from training."),
        ("restart_time", time_or_zero, "10m", "The time from a failure until training continues."),
        ("interval", time, None, "The training time between checkpoints. Default: the Young-Daly interval."),
        ("step_time", time, None, "The time of one step, to compare the goodput with and without snapshots inside it."),
        ("snapshot_time", time, "10s", "The time that a snapshot takes from a step."),
        ("mfu", share, None, "The model FLOPs utilisation while training, to multiply by the goodput."),
        ("goodput", share, None, "A measured goodput to multiply --mfu by, in place of the predicted one."),
        ("seed", seed, "0", "The seed of the simulation."),
    ]
    parser = Parser("goodput", SUMMARY)
    for name, parse, default, text in flags:
        if default:
            text += f" Default: {default}."
        parser.add_argument(f"--{name}", type=parse, default=default, metavar="VALUE", help=text)
    parser.add_json_flag()
    return parser


def _parse_share(text: str) -> float:
    """Parse `0.46` or `46%`."""
    number = float(text.rstrip().removesuffix("%"))
    return number / 100 if "%" in text else number


def _in_range(parse: Callable[[str], float], low: float, high: float, wanted: str) -> Callable[[str], float]:
    """Return an argparse type that accepts values from `low` to `high`. Its error says that they should be `wanted`."""

    def parse_in_range(text: str) -> float:
        reason = f"it should be {wanted}"
        try:
            value = parse(text)
            if low <= value <= high:
                return value
        except ValueError as error:
            if parse is parse_duration:  # its own message shows how to write a time
                reason = str(error)
        raise ArgumentTypeError(f"{brief(text)} will not do; {reason}")

    return parse_in_range
