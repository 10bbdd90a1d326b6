"""The result of one of the doctor's checks."""

from dataclasses import dataclass
from typing import Literal

_PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 0}


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "failed", "skipped"]
    problem: str | None = None  # why it failed or was skipped, and what to install
    rate: float | None = None  # in `unit` a second
    unit: str | None = None
    is_used: bool = False  # of the kernels for one case, whether a run takes this one

    @property
    def speed(self) -> str:
        """The rate as text, such as `412 TFLOP/s`."""
        if self.rate is None:
            return ""
        if self.unit not in ("FLOP", "B"):
            return f"{self.rate:,.0f} {self.unit}/s"
        prefix, scale = next((prefix, scale) for prefix, scale in _PREFIXES.items() if self.rate >= scale)
        return f"{self.rate / (scale or 1):.3g} {prefix}{self.unit}/s"


def outcome(name: str, problem: str | None, rate: float | None = None, unit: str | None = None) -> Check:
    """Return a check that failed if there is a `problem`, and otherwise one with its rate."""
    return Check(name, "failed", problem) if problem else Check(name, "ok", rate=rate, unit=unit)
