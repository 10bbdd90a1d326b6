"""What `longstraw goodput` prints."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from longstraw.config.units import DAY, HOUR, YEAR, duration, table
from longstraw.plan.goodput.model import Checkpointing, Simulation, young_daly_interval

_INTERVAL_FACTORS, _SIZE_FACTORS = (1 / 4, 1 / 2, 1, 2, 4), (1 / 16, 1 / 4, 1, 4, 16)
_MOST_CAUSES = 20  # that are printed


@dataclass(frozen=True)
class GoodputReport:
    case: Checkpointing
    days: float
    seed: int
    devices: int | None = None
    mfu: float | None = None
    measured_goodput: float | None = None  # takes the expected one's place beside the MFU
    causes: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def simulation(self) -> Simulation:
        return self.case.simulate(self.days * DAY, self.seed)

    def as_dict(self) -> dict[str, Any]:
        case, simulation = self.case, self.simulation
        return {
            "mtbf_hours": case.mtbf / HOUR,
            "device_mtbf_years": self.devices and self.devices * case.mtbf / YEAR,
            "checkpoint_hours": case.checkpoint_time / HOUR,
            "restart_hours": case.restart_time / HOUR,
            "best_interval_hours": _best(case).interval / HOUR,
            "interval_hours": case.interval / HOUR,
            "goodput": case.goodput,
            "shares": case.shares(),
            "days": self.days,
            "simulated_goodput": simulation.goodput,
            "simulated_goodput_range": [simulation.low, simulation.high],
            "simulated_failures": simulation.failures,
            "simulated_lost_hours": simulation.lost_seconds / HOUR,
            "mfu": self.mfu,
            "effective_mfu": self.mfu and self.mfu * self._goodput_for_mfu,
            "causes": dict(self.causes),
            "table": [
                {"devices": self.devices and round(self.devices * factor), "mtbf_hours": each.mtbf / HOUR}
                | {"interval_hours": each.interval / HOUR, "goodput": each.goodput}
                for factor, row in self._grid().items()
                for each in row
            ],
        }

    def __str__(self) -> str:
        parts = (self._summary(), self._uses(), self._cause_lines(), self._grid_lines())
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    @property
    def _goodput_for_mfu(self) -> float:
        return self.case.goodput if self.measured_goodput is None else self.measured_goodput

    def _summary(self) -> list[str]:
        case, best, found = self.case, _best(self.case), self.simulation
        each = f", or {duration(case.mtbf * self.devices)} for each of {self.devices:,} devices" if self.devices else ""
        lines = {
            "Between failures": duration(case.mtbf) + each,
            "Checkpoint, restart": f"{duration(case.checkpoint_time)}, {duration(case.restart_time)}",
            "Young-Daly interval": f"{duration(best.interval)}, for an expected goodput of {best.goodput:.1%}",
            "Given interval": case != best and f"{duration(case.interval)}, for {case.goodput:.1%}",
            "Simulated goodput": f"{found.goodput:.1%}; 9 in 10 of {found.trials:,} runs had {found.low:.1%} to "
            f"{found.high:.1%}",
            f"In {self.days:g} days": f"{found.failures:,.1f} failures (none during a restart), and "
            f"{found.lost_seconds / HOUR:,.1f} hours lost",
            "MFU x goodput": self.mfu
            and f"{self.mfu:.1%} x {self._goodput_for_mfu:.1%} = {self.mfu * self._goodput_for_mfu:.1%}",
        }
        return [f"{name:<21}{text}" for name, text in lines.items() if text]

    def _uses(self) -> list[str]:
        rows = [[use, f"{share:.1%}", f"{share * self.days * 24:,.1f}"] for use, share in self.case.shares().items()]
        return table([["Where the time goes", "Share", "Hours"], *rows])

    def _cause_lines(self) -> list[str]:
        shares, total = self.case.shares(), sum(self.causes.values())
        hours = (shares["lost work"] + shares["restarting"]) * self.days * 24
        most = sorted(self.causes.items(), key=lambda pair: -pair[1])[:_MOST_CAUSES]
        rows = [[" ".join(cause.split())[:60], f"{count:,}", f"{hours * count / total:,.1f}"] for cause, count in most]
        return table([["Cause", "Failures", "Hours lost"], *rows]) if rows else []

    def _grid(self) -> dict[float, list[Checkpointing]]:
        """By the cluster's size against this one's: at each interval, and then at its own best."""
        intervals = [factor * _best(self.case).interval for factor in _INTERVAL_FACTORS]
        sizes = [factor for factor in _SIZE_FACTORS if not (self.devices or 0) * factor % 1]
        cases = {factor: replace(self.case, mtbf=self.case.mtbf / factor) for factor in sizes}
        return {f: [*(replace(case, interval=one) for one in intervals), _best(case)] for f, case in cases.items()}

    def _grid_lines(self) -> list[str]:
        grid = self._grid()
        header = ["Devices" if self.devices else "Size", "MTBF", *(duration(each.interval) for each in grid[1][:-1])]
        rows = [
            [
                f"{self.devices * factor:,.0f}" if self.devices else f"x {factor:g}",
                duration(row[0].mtbf),
                *(f"{each.goodput:.1%}" for each in row[:-1]),
                f"{row[-1].goodput:.1%} at {duration(row[-1].interval)}",
            ]
            for factor, row in grid.items()
        ]
        return ["Goodput by cluster size and interval", *table([[*header, "Its own interval"], *rows])]


def _best(case: Checkpointing) -> Checkpointing:
    return replace(case, interval=young_daly_interval(case.mtbf, case.checkpoint_time))
