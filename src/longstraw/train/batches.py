"""Each step's examples. Threads may load those of the next steps meanwhile."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.order import Order


class Batches:
    """Tokenizers, image decoders and file reads release the GIL, so threads need no copy of the data."""

    def __init__(self, config: LongStrawConfig, examples: Any) -> None:
        self._config, self._examples = config, examples
        self._order = Order(config, examples.documents().tolist())
        self.timetable = self._order.timetable
        self._workers = ThreadPoolExecutor(config.num_workers, "longstraw-loader") if config.num_workers else None
        self._ahead: dict[int, Future[list[Any]]] = {}

    def take(self, step: int) -> list[Any]:
        """A fault in a row is raised at its own step."""
        if self._workers is None:
            return self._load(self._order.batch(step - 1))
        for later in range(step, min(step + self._config.num_workers, self._config.num_steps or step) + 1):
            if later not in self._ahead:
                self._ahead[later] = self._workers.submit(self._load, self._order.batch(later - 1))
        return self._ahead.pop(step).result()

    def close(self) -> None:
        if self._workers:
            self._workers.shutdown(wait=False, cancel_futures=True)

    def _load(self, places: list[int]) -> list[Any]:
        return [self._examples[place] for place in places]
