"""What a model's layers keep of a prompt and what they compute, as plain numbers."""

from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import cycle, islice
from math import ceil
from typing import Self

WIDE_BYTES = 4  # of a number in fp32


@dataclass(frozen=True)
class Pairs:
    """What a layer does for one query and one key, in a forward pass."""

    flops: int
    reach: int | None = None  # the most keys that a query sees
    scattered: bool = False  # each query's keys are its own, and are fetched one by one
    # With no fused kernel: the fp32 numbers that it makes, and the most that are in a tile on a CPU and on a GPU.
    unfused: int = 0
    tile: tuple[int, int] = (0, 0)
    head_width: int = 64  # on which a fused kernel's speed depends


@dataclass(frozen=True)
class LayerSpec:
    """Sizes count numbers in the model's type, unless they say fp32."""

    kind: str
    paged_per_token: int = 0
    carried: int = 0  # at each chunk boundary, as is the next
    carried_fp32: int = 0
    graph_per_token: int = 0  # what autograd saves, as is the next
    graph_fp32_per_token: int = 0
    fp32_flops_per_token: int = 0  # besides those of its linear layers
    by_head_per_token: int = 0  # that ranks which divide its heads send there and back
    pairs: Pairs | None = None
    operations: int = 0  # about how many ops one call launches
    has_gradient: bool = True

    @property
    def window(self) -> int | None:
        return self.pairs.reach if self.pairs and not self.pairs.scattered else None

    @property
    def query_width(self) -> int:
        """Of all heads. A pair takes two products of that width, or one where there is no value."""
        return self.pairs.flops // (4 if self.has_gradient else 2) if self.pairs else 0

    @property
    def sees_all(self) -> bool:
        """It attends to every earlier token."""
        return bool(self.pairs and not self.pairs.reach and self.has_gradient)

    def graph_bytes_per_token(self, item_bytes: int) -> int:
        return self.graph_per_token * item_bytes + self.graph_fp32_per_token * WIDE_BYTES


@dataclass(frozen=True)
class LayerPlan:
    """The layers that keep state, in order, and the widths of what lies between them."""

    layers: tuple[LayerSpec, ...]
    blocks: int
    hidden: int
    mlp: int  # for experts, the summed width of those that a token visits
    vocabulary: int = 0
    experts_per_token: int = 0
    mlp_tensors: int = 4  # that a graph saves, of the MLP's width
    has_fused_norms: bool = False  # or else they save their input in fp32

    @property
    def counts(self) -> dict[str, int]:
        """How many layers there are of each kind."""
        return dict(Counter(layer.kind for layer in self.layers).most_common())

    def __str__(self) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in self.counts.items())

    def state_bytes_per_token(self, item_bytes: int) -> int:
        return item_bytes * sum(layer.paged_per_token for layer in self.layers)

    def as_observed(self, calls: int, paged_per_token: int) -> Self:
        """Corrected by a real pass. A few families run their layers more than once, or keep more than they seem to."""
        layers = tuple(islice(cycle(self.layers), calls))
        expected = sum(layer.paged_per_token for layer in layers)
        scale = Fraction(paged_per_token, expected or 1)
        return replace(self, layers=tuple(replace(s, paged_per_token=ceil(s.paged_per_token * scale)) for s in layers))

    def boundary_bytes(self, item_bytes: int) -> int:
        return sum(layer.carried * item_bytes + layer.carried_fp32 * WIDE_BYTES for layer in self.layers)

    def graph_bytes_per_token(self, item_bytes: int) -> int:
        """What autograd saves with LoRA on every linear layer.

        A block saves an input and an output for each of its two norms, its MLP's tensors, and each visited
        expert's input and output.
        """
        narrow = self.mlp_tensors * self.mlp + (2 + 2 * self.experts_per_token) * self.hidden
        block = 2 * self.hidden * (item_bytes if self.has_fused_norms else WIDE_BYTES) + narrow * item_bytes
        return self.blocks * block + sum(layer.graph_bytes_per_token(item_bytes) for layer in self.layers)
