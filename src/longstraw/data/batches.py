"""Loading each step's examples."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.data.order import Order


class Batches:
    """Returns each step's examples, while `num_workers` threads prefetch those of the next steps.

    Tokenizers, image decoders and file reads release the GIL, so threads suffice and need no copy of the data.
    """

    def __init__(self, config: LongStrawConfig, examples: Any) -> None:
        self._config = config
        self._examples = examples
        self._row_order = Order(config, examples.documents().tolist())
        self._threads = ThreadPoolExecutor(config.num_workers, "longstraw-loader") if config.num_workers else None
        self._prefetched: dict[int, Future[list[Any]]] = {}

    def take(self, step: int) -> list[Any]:
        """Return the examples of `step`, which counts from 1. An error in a row is raised at that row's step."""
        if self._threads is None:
            return self._load(self._row_order.batch(step - 1))
        stride = self._config.num_iterations  # the steps between take no new rows
        last_step = min(step + stride * self._config.num_workers, self._config.num_steps or step)
        for coming_step in range(step, last_step + 1, stride):
            if coming_step not in self._prefetched:
                indices = self._row_order.batch(coming_step - 1)
                self._prefetched[coming_step] = self._threads.submit(self._load, indices)
        return self._prefetched.pop(step).result()

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _load(self, indices: list[int]) -> list[Any]:
        return [self._examples[index] for index in indices]
