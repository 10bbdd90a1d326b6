"""A model of goodput, in which failures come at random and each one costs the work since the last checkpoint.

Failures are a Poisson process of the time that the job is up: none strikes during a restart. Times are in seconds.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

MOST_FAILURES = 10**7  # the most failures in one simulated run
_FAILURES_WANTED = 200_000  # over all trials
_MOST_TRIALS = 2000


def young_daly_interval(mtbf: float, checkpoint_time: float) -> float:
    """Return the time between checkpoints that loses the least, by Young's and Daly's first-order formula."""
    return math.sqrt(2 * checkpoint_time * mtbf)


@dataclass(frozen=True)
class Simulation:
    """The results of many simulated runs. All but the percentiles are means over the trials."""

    trials: int
    goodput: float
    low: float  # the 5th percentile of a trial's goodput
    high: float  # the 95th percentile
    failures: float
    lost_seconds: float


@dataclass(frozen=True)
class Checkpointing:
    """A job that saves checkpoints at a fixed interval, on a cluster that fails."""

    mtbf: float  # the mean time between failures
    checkpoint_time: float
    restart_time: float
    interval: float  # the training time between two checkpoints

    @property
    def goodput(self) -> float:
        """The expected share of the time that goes to training which is not lost."""
        return self.shares()["training"]

    def shares(self) -> dict[str, float]:
        """Return the expected share of the time that goes to each use.

        A period of training and its save fails e^(period / mtbf) - 1 times on average before it succeeds, and each
        failure takes mtbf + restart_time in all.
        """
        exponent = (self.interval + self.checkpoint_time) / self.mtbf
        periods_per_failure = math.exp(-exponent) / -math.expm1(-exponent)  # in this form it cannot overflow
        seconds_per_failure = self.mtbf + self.restart_time
        training = self.interval * periods_per_failure / seconds_per_failure
        saving = self.checkpoint_time * periods_per_failure / seconds_per_failure
        restarting = self.restart_time / seconds_per_failure
        lost = max(0.0, 1 - training - saving - restarting)
        return {"training": training, "saving": saving, "lost work": lost, "restarting": restarting}

    def between_steps(self, step_time: float) -> "Checkpointing":
        """Return this job with its interval rounded to whole steps, as no checkpoint can lie inside one."""
        return replace(self, interval=max(1, round(self.interval / step_time)) * step_time)

    def with_snapshots(self, step_time: float, snapshot_time: float) -> "Checkpointing":
        """Return this job with snapshots at their Young-Daly interval, and a checkpoint after each step that has any.

        The checkpoint's time is spread over the step's snapshots.
        """
        interval = young_daly_interval(self.mtbf, snapshot_time)
        if interval >= step_time:
            return self.between_steps(step_time)
        saving_time = snapshot_time + self.checkpoint_time * interval / step_time
        return replace(self, checkpoint_time=saving_time, interval=interval)

    def simulate(self, seconds: float, seed: int) -> Simulation:
        """Simulate many runs of that length. Work that is unsaved at the end of a run counts as done."""
        random = np.random.RandomState(seed)
        expected_failures = seconds / (self.mtbf + self.restart_time)
        trials = max(1, min(_MOST_TRIALS, int(_FAILURES_WANTED / max(1.0, expected_failures))))
        runs = [self._simulate_run(seconds, expected_failures, random) for _ in range(trials)]
        useful_seconds, failures = np.array(runs).T
        low, high = np.percentile(useful_seconds / seconds, [5, 95]).tolist()
        mean_useful = float(useful_seconds.mean())
        return Simulation(trials, mean_useful / seconds, low, high, float(failures.mean()), seconds - mean_useful)

    def _simulate_run(
        self, seconds: float, expected_failures: float, random: np.random.RandomState
    ) -> tuple[float, int]:
        """Return one run's useful seconds and its number of failures."""
        uptimes = np.empty(0)
        while uptimes.sum() + len(uptimes) * self.restart_time <= seconds:
            uptimes = np.append(uptimes, random.exponential(self.mtbf, int(1.1 * expected_failures) + 16))
        start_times = np.append(0.0, np.cumsum(uptimes + self.restart_time))
        failures = int(np.searchsorted(start_times[:-1] + uptimes, seconds))

        # An uptime that ends in a failure keeps only its whole periods. The last one also keeps its unsaved work.
        period = self.interval + self.checkpoint_time
        saved_periods = (uptimes[:failures] // period).sum()
        last_periods, unsaved_seconds = divmod(max(0.0, seconds - start_times[failures]), period)
        return (saved_periods + last_periods) * self.interval + min(unsaved_seconds, self.interval), failures
