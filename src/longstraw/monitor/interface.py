"""How running work reports its progress and its warnings."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol


class Monitor(Protocol):
    def phase(self, name: str, total: int, unit: str = "tokens") -> AbstractContextManager[Callable[[int], None]]:
        """Time a phase and show its progress. Yields a function that takes how many more units are done."""
        ...

    def warn(self, message: str) -> None: ...


class QuietMonitor:
    """A monitor that shows nothing and keeps the warnings."""

    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self._on_progress = on_progress
        self.warnings: list[str] = []

    @contextmanager
    def phase(self, name: str, total: int, unit: str = "tokens") -> Iterator[Callable[[int], None]]:
        yield lambda done: self._on_progress()

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def pass_warnings_to(self, monitor: Monitor) -> None:
        while self.warnings:
            monitor.warn(self.warnings.pop(0))
