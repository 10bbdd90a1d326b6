"""RoPE whose frequencies depend on the length of the whole sequence: `longrope` and `dynamic`.

The stock module takes that length from the last position that it is given, which would differ from chunk to chunk. So
a span has a `rope_length`, and all passes over it and after it get the frequencies of a sequence of that length.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longstraw.errors import UnsupportedModelError
from longstraw.models.patching import replaced, restoring
from longstraw.models.rope import rope_settings


@dataclass(frozen=True)
class _Table:
    """One set of frequencies of a rotary module. Some have one for each type of layer."""

    module: Any
    layer_type: str | None
    rope_type: str
    threshold: int  # up to this length they are the original ones

    def name(self, attribute: str) -> str:
        return f"{self.layer_type}_{attribute}" if self.layer_type else attribute

    @property
    def original(self) -> Tensor:
        return getattr(self.module, self.name("original_inv_freq"))

    def frequencies(self, length: int) -> Tensor:
        if length <= self.threshold:
            return self.original
        compute = ROPE_INIT_FUNCTIONS[self.rope_type]
        found, _ = compute(self.module.config, self.original.device, seq_len=length, layer_type=self.layer_type)
        return found.to(self.original) if self.rope_type == "longrope" else found  # as the stock module holds them


class LengthDependentRope:
    """A model's rotary modules that depend on the length. Most models have none, and then this changes nothing."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = [table for module in modules if "rope_type" in vars(module) for table in _tables_of(module)]
        self.thresholds = sorted({table.threshold for table in self._tables})
        self._frequencies: dict[int, list[Tensor]] = {}  # by length

    def length_for(self, tokens: int) -> int:
        """Return the least length that has the frequencies of a sequence of so many tokens."""
        passed = [table for table in self._tables if tokens > table.threshold]
        return max((table.threshold + 1 if table.rope_type == "longrope" else tokens for table in passed), default=0)

    def require_within(self, length: int, tokens: int) -> None:
        """Refuse a sequence of so many tokens if they would have the frequencies of one longer than `length`."""
        if self.length_for(tokens) > length:
            raise UnsupportedModelError(
                f"Past {self.thresholds[0]:,} tokens, this model's {self._tables[0].rope_type} RoPE changes with the "
                f"length of the sequence. At {tokens:,} tokens it differs from the one with which the prompt was read. "
                "Give `read` a sequence_length that covers the prompt and its longest response."
            )

    @contextmanager
    def pinned(self, length: int) -> Iterator[None]:
        """Give every position the frequencies of a sequence of this length."""
        if length not in self._frequencies:
            self._frequencies[length] = [table.frequencies(length) for table in self._tables]
        with ExitStack() as undo:
            for table, frequencies in zip(self._tables, self._frequencies[length], strict=True):
                attributes = vars(table.module)
                fixed = {**attributes["rope_type"], table.layer_type: "default"} if table.layer_type else "default"
                undo.enter_context(replaced(attributes, "rope_type", fixed))
                undo.enter_context(replaced(attributes, table.name("inv_freq"), frequencies))
            yield

    @contextmanager
    def as_new(self) -> Iterator[None]:
        """Run the stock modules as if unused. A `dynamic` one keeps the frequencies of the longest text it has seen."""
        with restoring(table.module for table in self._tables):
            for table in self._tables:
                setattr(table.module, table.name("inv_freq"), table.original.clone())
                setattr(table.module, table.name("max_seq_len_cached"), table.module.original_max_seq_len)
            yield


def _tables_of(module: Any) -> Iterator[_Table]:
    by_layer_type = module.rope_type if isinstance(module.rope_type, dict) else {None: module.rope_type}
    for layer_type, rope_type in by_layer_type.items():
        if rope_type == "dynamic":
            yield _Table(module, layer_type, rope_type, module.original_max_seq_len)
        elif rope_type == "longrope":
            settings = rope_settings(module.config)[layer_type]
            if settings["short_factor"] != settings["long_factor"]:
                yield _Table(module, layer_type, rope_type, settings["original_max_position_embeddings"])
