"""How much of a run's time is useful, when failures come at random and each costs the work since a checkpoint.

Failures are a Poisson process of the time that the job is up: none strikes during a restart. Times are in seconds.
"""

import math
from dataclasses import dataclass

import numpy as np

MOST_FAILURES = 10**7  # in one simulated run
_FAILURES_WANTED, _MOST_TRIALS = 200_000, 2000


def young_daly_interval(mtbf: float, checkpoint_time: float) -> float:
    return math.sqrt(2 * checkpoint_time * mtbf)


@dataclass(frozen=True)
class Simulation:
    """Means over the trials."""

    trials: int
    goodput: float
    low: float  # the 5th percentile of a trial's goodput, and the 95th
    high: float
    failures: float
    lost_seconds: float


@dataclass(frozen=True)
class Checkpointing:
    mtbf: float
    checkpoint_time: float
    restart_time: float
    interval: float  # of work between two checkpoints

    @property
    def goodput(self) -> float:
        return self.shares()["training"]

    def shares(self) -> dict[str, float]:
        """A period of work and its save, T, fails e^(T/M) - 1 times on average, and each takes M + R in all."""
        period, cycle = self.interval + self.checkpoint_time, self.mtbf + self.restart_time
        exponent = period / self.mtbf
        periods_per_failure = math.exp(-exponent) / -math.expm1(-exponent)  # so, it cannot overflow
        training, saving = (part * periods_per_failure / cycle for part in (self.interval, self.checkpoint_time))
        restarting = self.restart_time / cycle
        lost = max(0.0, 1 - training - saving - restarting)
        return {"training": training, "saving": saving, "lost work": lost, "restarting": restarting}

    def simulate(self, seconds: float, seed: int) -> Simulation:
        """Many runs of that length. Work that is unsaved at the end of one counts as done."""
        draw, expected = np.random.RandomState(seed), seconds / (self.mtbf + self.restart_time)
        trials = max(1, min(_MOST_TRIALS, int(_FAILURES_WANTED / max(1.0, expected))))
        useful, failures = np.array([self._one_run(seconds, expected, draw) for _ in range(trials)]).T
        low, high = np.percentile(useful / seconds, [5, 95]).tolist()
        mean = float(useful.mean())
        return Simulation(trials, mean / seconds, low, high, float(failures.mean()), seconds - mean)

    def _one_run(self, seconds: float, expected: float, draw: np.random.RandomState) -> tuple[float, int]:
        ups = np.empty(0)
        while ups.sum() + len(ups) * self.restart_time <= seconds:
            ups = np.append(ups, draw.exponential(self.mtbf, int(1.1 * expected) + 16))
        starts = np.append(0.0, np.cumsum(ups + self.restart_time))
        failures = int(np.searchsorted(starts[:-1] + ups, seconds))
        period = self.interval + self.checkpoint_time
        last, rest = divmod(max(0.0, seconds - starts[failures]), period)
        return ((ups[:failures] // period).sum() + last) * self.interval + min(rest, self.interval), failures
