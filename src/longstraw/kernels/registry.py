"""Chooses, for each fast path and each kind of input, the fastest kernel that agrees with the path's reference.

The limits of fused kernels vary with the release and the device, so trying one is a surer guide than a table.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from longstraw.kernels.probing import seconds_of, why_unusable

K = TypeVar("K")

# How much faster a kernel must be to displace one that is listed before it. Noise then rarely changes a choice.
_LEAST_GAIN = 1.05


class Case(NamedTuple):
    """All that the choice of a kernel depends on. A path leaves out what does not apply to it."""

    device: torch.device
    dtype: torch.dtype
    width: int = 0  # of a head's keys
    value_width: int = 0
    group: int = 1  # the query heads of each key head
    has_window: bool = False
    softcap: float | None = None
    is_latent: bool = False  # the keys' first channels are the values

    def __str__(self) -> str:
        parts = {
            str(self.dtype).removeprefix("torch."): True,
            f"width {self.width}": self.width,
            f"values {self.value_width}": self.value_width not in (0, self.width),
            f"group {self.group}": self.group > 1,
            "window": self.has_window,
            f"soft-cap {self.softcap}": self.softcap,
            "latent": self.is_latent,
        }
        return ", ".join(part for part, applies in parts.items() if applies)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_tensor_cores(self) -> bool:
        """Whether the type has 16 bits and the GPU is an Ampere or later, as most fused kernels need."""
        return self.on_gpu and self.dtype.itemsize == 2 and torch.cuda.get_device_capability(self.device) >= (8, 0)


class Package(NamedTuple):
    """An optional package."""

    module: str
    remedy: str  # how to install it


TRITON = Package("triton", "pip install 'longstraw[cuda]'")


@dataclass(frozen=True)
class Candidate(Generic[K]):
    name: str
    load: Callable[[Case], K]
    suits: Callable[[Case], bool] = lambda case: True
    package: Package | None = None


class Trial(NamedTuple):
    """A piece of work by which kernels are timed."""

    amount: float
    unit: Literal["FLOP", "B"]
    run: Callable[[], Any]


@dataclass(frozen=True, eq=False)
class FastPath(Generic[K]):
    """One operation, with its kernels."""

    name: str
    candidates: Sequence[Candidate[K]]  # the likeliest to be fastest come first
    reference: Candidate[K]  # works everywhere, and serves where no candidate does
    agrees: Callable[[K, Case], bool]  # compares a kernel with the reference on small inputs
    trial: Callable[[K, Case], Trial]

    def choose(self, case: Case) -> K:
        return REGISTRY.choose(self, case)


@dataclass(frozen=True)
class Verdict:
    """What came of trying one kernel."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    problem: str | None = None
    kernel: Any = None
    rate: float | None = None  # in `unit` a second
    unit: str | None = None


def try_candidates(path: FastPath[K], case: Case) -> list[Verdict]:
    """Compare each candidate that suits the case with the reference."""
    with _trying(case.device):
        return [_compare(path, candidate, case) for candidate in path.candidates if candidate.suits(case)]


def reference_verdict(path: FastPath[K], case: Case) -> Verdict:
    """Return the path's reference as a usable kernel. It needs no comparison."""
    return Verdict(path.reference.name, "ok", kernel=path.reference.load(case))


def timed(path: FastPath[K], verdict: Verdict, case: Case) -> Verdict:
    """Return a usable kernel's verdict with its rate. It fails after all if it cannot run the larger input."""
    results = []

    def measure() -> bool:
        trial = path.trial(verdict.kernel, case)
        results.append(replace(verdict, rate=trial.amount / seconds_of(trial.run, case.device), unit=trial.unit))
        return True

    if verdict.status != "ok":
        return verdict
    try:
        with _trying(case.device):
            problem = why_unusable(measure)
    except torch.OutOfMemoryError:  # the order of the candidates decides, then
        return verdict
    return Verdict(verdict.name, "failed", problem) if problem else results[0]


def best(verdicts: Sequence[Verdict], case: Case) -> Verdict | None:
    """Return the fastest usable kernel. On a CPU it is the first, so that the same run always rounds alike."""
    chosen = None
    for verdict in verdicts:
        if verdict.status != "ok":
            continue
        if chosen is None or (case.on_gpu and chosen.rate and (verdict.rate or 0) > _LEAST_GAIN * chosen.rate):
            chosen = verdict
    return chosen


def label(path: FastPath[Any], case: Case) -> str:
    return f"{path.name} ({case})"


class Registry:
    """Remembers the choices of a process, and which of them the present run has used."""

    def __init__(self) -> None:
        self._chosen: dict[tuple[FastPath[Any], Case], Verdict] = {}
        self._used: dict[tuple[FastPath[Any], Case], Verdict] = {}
        self._recorded: Mapping[str, str] = {}

    def choose(self, path: FastPath[K], case: Case) -> K:
        key = (path, case)
        if key not in self._used:
            recorded = self._recorded.get(label(path, case))
            verdict = self._chosen.get(key)
            if verdict is None or recorded not in (None, verdict.name):
                verdict = _first_use(path, case, recorded)
            if recorded is None:  # a later run is not bound by this one's record
                self._chosen[key] = verdict
            self._used[key] = verdict
        return self._used[key].kernel

    def begin_run(self, recorded: Mapping[str, str]) -> None:
        """Start a new list of `used` kernels. Those that an earlier start has `recorded` are taken with no timing."""
        self._used.clear()
        self._recorded = recorded

    def used(self, dtype: torch.dtype | None = None) -> dict[str, str]:
        """Return the name of each kernel that the run has used, by the label of its path and case."""
        return {label(*key): verdict.name for key, verdict in self._used.items() if dtype in (None, key[1].dtype)}


REGISTRY = Registry()


def _first_use(path: FastPath[K], case: Case, recorded: str | None) -> Verdict:
    """Try the candidates, warn of each that cannot be used, and return the choice. A recorded reference gives way."""
    reference = reference_verdict(path, case)
    verdicts = try_candidates(path, case)
    chosen = next((verdict for verdict in verdicts if (verdict.name, verdict.status) == (recorded, "ok")), None)
    if chosen is None:
        if case.on_gpu and sum(verdict.status == "ok" for verdict in verdicts) > 1:
            verdicts = [timed(path, verdict, case) for verdict in verdicts]
        chosen = best(verdicts, case) or reference

    outcome = f"{label(path, case)} uses {chosen.name}"
    for verdict in verdicts:
        if verdict.status == "failed" or (verdict.status == "skipped" and chosen is reference):
            warnings.warn(f"{verdict.name} is skipped, and {outcome}: {verdict.problem}", stacklevel=2)
    if recorded not in (None, chosen.name):
        warnings.warn(
            f"The run began with {recorded}, but the usable kernels have changed, so {outcome}.", stacklevel=2
        )
    return chosen


def _compare(path: FastPath[K], candidate: Candidate[K], case: Case) -> Verdict:
    if candidate.package and find_spec(candidate.package.module) is None:
        return Verdict(candidate.name, "skipped", f"it is not installed. To get it: {candidate.package.remedy}")
    kernels = []

    def agrees() -> bool:
        kernels.append(candidate.load(case))
        return path.agrees(kernels[0], case)

    problem = why_unusable(agrees)
    return Verdict(candidate.name, "failed", problem) if problem else Verdict(candidate.name, "ok", kernel=kernels[0])


@contextmanager
def _trying(device: torch.device) -> Iterator[None]:
    """Shut out the state of the pass in which a first use happens, such as a checkpoint's hooks."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield
