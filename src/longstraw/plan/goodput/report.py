"""The report that `longstraw goodput` prints, as text or as JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from longstraw.config.units import DAY, HOUR, YEAR, duration, table
from longstraw.plan.goodput.model import Checkpointing, Simulation, young_daly_interval

_INTERVAL_FACTORS = (1 / 4, 1 / 2, 1, 2, 4)  # times the best interval
_SIZE_FACTORS = (1 / 16, 1 / 4, 1, 4, 16)  # times the cluster's size
_MOST_PRINTED_CAUSES = 20
_MOST_CAUSE_CHARACTERS = 60


@dataclass(frozen=True)
class GoodputReport:
    """The expected and the simulated goodput of one job, and a table of other intervals and cluster sizes."""

    case: Checkpointing
    days: float  # the length of a simulated run
    seed: int
    devices: int | None = None
    mfu: float | None = None
    measured_goodput: float | None = None  # if given, the MFU is multiplied by this and not by the expected goodput
    causes: Mapping[str, int] = field(default_factory=dict)  # the number of failures by cause
    step_time: float | None = None  # if given, the report compares steps with and without snapshots
    snapshot_time: float = 10.0

    @cached_property
    def simulation(self) -> Simulation:
        return self.case.simulate(self.days * DAY, self.seed)

    def as_dict(self) -> dict[str, Any]:
        """Return the report as `longstraw goodput --json` prints it."""
        case, simulation = self.case, self.simulation
        return {
            "mtbf_hours": case.mtbf / HOUR,
            "device_mtbf_years": self.devices * case.mtbf / YEAR if self.devices else None,
            "checkpoint_hours": case.checkpoint_time / HOUR,
            "restart_hours": case.restart_time / HOUR,
            "best_interval_hours": _at_best_interval(case).interval / HOUR,
            "interval_hours": case.interval / HOUR,
            "goodput": case.goodput,
            "shares": case.shares(),
            "days": self.days,
            "simulated_goodput": simulation.goodput,
            "simulated_goodput_range": [simulation.low, simulation.high],
            "simulated_failures": simulation.failures,
            "simulated_lost_hours": simulation.lost_seconds / HOUR,
            "mfu": self.mfu,
            "effective_mfu": self.mfu * self._goodput_for_mfu if self.mfu else None,
            "causes": dict(self.causes),
            "table": self._grid_records(),
            "snapshots": self._snapshots(),
        }

    def __str__(self) -> str:
        sections = (
            self._summary_lines(),
            self._snapshot_lines(),
            self._share_lines(),
            self._cause_lines(),
            self._grid_lines(),
        )
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    @property
    def _goodput_for_mfu(self) -> float:
        return self.case.goodput if self.measured_goodput is None else self.measured_goodput

    def _summary_lines(self) -> list[str]:
        case, simulation = self.case, self.simulation
        best = _at_best_interval(case)
        between_failures = duration(case.mtbf)
        if self.devices:
            between_failures += f", or {duration(case.mtbf * self.devices)} for each of {self.devices:,} devices"
        lines = {
            "Between failures": between_failures,
            "Checkpoint, restart": f"{duration(case.checkpoint_time)}, {duration(case.restart_time)}",
            "Young-Daly interval": f"{duration(best.interval)}, for an expected goodput of {best.goodput:.1%}",
        }
        if case != best:
            lines["Given interval"] = f"{duration(case.interval)}, for {case.goodput:.1%}"
        lines["Simulated goodput"] = (
            f"{simulation.goodput:.1%}; 9 in 10 of {simulation.trials:,} runs had {simulation.low:.1%} to "
            f"{simulation.high:.1%}"
        )
        lines[f"In {self.days:g} days"] = (
            f"{simulation.failures:,.1f} failures (none during a restart), and "
            f"{simulation.lost_seconds / HOUR:,.1f} hours lost"
        )
        if self.mfu:
            goodput = self._goodput_for_mfu
            lines["MFU x goodput"] = f"{self.mfu:.1%} x {goodput:.1%} = {self.mfu * goodput:.1%}"
        return [f"{label:<21}{text}" for label, text in lines.items()]

    def _snapshots(self) -> dict[str, float] | None:
        if self.step_time is None:
            return None
        case = self.case.with_snapshots(self.step_time, self.snapshot_time)
        return {
            "interval_hours": case.interval / HOUR,
            "per_step": math.ceil(self.step_time / case.interval) - 1,
            "goodput": case.goodput,
            "goodput_without": self.case.between_steps(self.step_time).goodput,
        }

    def _snapshot_lines(self) -> list[str]:
        snapshots = self._snapshots()
        if not (snapshots and self.step_time):
            return []
        lines = [
            f"With checkpoints only between steps of {duration(self.step_time)}: {snapshots['goodput_without']:.1%}"
        ]
        if not snapshots["per_step"]:
            return [*lines, "A step is too short for a snapshot."]
        every = duration(snapshots["interval_hours"] * HOUR)
        return [
            *lines,
            f"With {snapshots['per_step']:,} snapshots in a step, one every {every}: {snapshots['goodput']:.1%}",
        ]

    def _share_lines(self) -> list[str]:
        rows = [["Where the time goes", "Share", "Hours"]]
        for use, share in self.case.shares().items():
            rows.append([use, f"{share:.1%}", f"{share * self.days * 24:,.1f}"])
        return table(rows)

    def _cause_lines(self) -> list[str]:
        """Return a table of the commonest causes, which share the lost hours in proportion to their counts."""
        if not self.causes:
            return []
        shares = self.case.shares()
        lost_hours = (shares["lost work"] + shares["restarting"]) * self.days * 24
        failures = sum(self.causes.values())
        rows = [["Cause", "Failures", "Hours lost"]]
        for cause, count in sorted(self.causes.items(), key=lambda item: -item[1])[:_MOST_PRINTED_CAUSES]:
            label = " ".join(cause.split())[:_MOST_CAUSE_CHARACTERS]
            rows.append([label, f"{count:,}", f"{lost_hours * count / failures:,.1f}"])
        return table(rows)

    def _grid(self) -> dict[float, list[Checkpointing]]:
        """Return a row for each multiple of the cluster's size: the job at each interval, and last at its own best."""
        best_interval = _at_best_interval(self.case).interval
        grid = {}
        for size_factor in _SIZE_FACTORS:
            if self.devices and self.devices * size_factor % 1:
                continue  # it would not be a whole number of devices
            resized = replace(self.case, mtbf=self.case.mtbf / size_factor)
            row = [replace(resized, interval=factor * best_interval) for factor in _INTERVAL_FACTORS]
            grid[size_factor] = [*row, _at_best_interval(resized)]
        return grid

    def _grid_records(self) -> list[dict[str, Any]]:
        records = []
        for size_factor, cases in self._grid().items():
            devices = round(self.devices * size_factor) if self.devices else None
            for case in cases:
                records.append(
                    {
                        "devices": devices,
                        "mtbf_hours": case.mtbf / HOUR,
                        "interval_hours": case.interval / HOUR,
                        "goodput": case.goodput,
                    }
                )
        return records

    def _grid_lines(self) -> list[str]:
        grid = self._grid()
        intervals = [duration(case.interval) for case in grid[1][:-1]]
        rows = [["Devices" if self.devices else "Size", "MTBF", *intervals, "Its own interval"]]
        for size_factor, (*cases, best) in grid.items():
            label = f"{self.devices * size_factor:,.0f}" if self.devices else f"x {size_factor:g}"
            goodputs = [f"{case.goodput:.1%}" for case in cases]
            rows.append([label, duration(best.mtbf), *goodputs, f"{best.goodput:.1%} at {duration(best.interval)}"])
        return ["Goodput by cluster size and interval", *table(rows)]


def _at_best_interval(case: Checkpointing) -> Checkpointing:
    return replace(case, interval=young_daly_interval(case.mtbf, case.checkpoint_time))
