"""What a model's layers keep of a prompt, as plain numbers."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerSpec:
    """Sizes count numbers in the model's type, unless they say fp32."""

    kind: str
    paged_per_token: int = 0
    carried: int = 0  # at each chunk boundary, as is the next
    carried_fp32: int = 0
    graph_per_token: int = 0  # an estimate of what autograd saves, as is the next
    graph_fp32_per_token: int = 0


@dataclass(frozen=True)
class LayerPlan:
    """The layers that keep state, in order, and the widths of what lies between them."""

    layers: tuple[LayerSpec, ...]
    blocks: int
    hidden: int
    mlp: int  # for experts, the summed width of those that a token visits

    @property
    def counts(self) -> dict[str, int]:
        """How many layers there are of each kind."""
        return dict(Counter(layer.kind for layer in self.layers).most_common())

    def __str__(self) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in self.counts.items())

    def state_bytes_per_token(self, item_bytes: int) -> int:
        return item_bytes * sum(layer.paged_per_token for layer in self.layers)

    def boundary_bytes(self, item_bytes: int) -> int:
        return sum(layer.carried * item_bytes + layer.carried_fp32 * 4 for layer in self.layers)

    def graph_bytes_per_token(self, item_bytes: int) -> int:
        """An estimate for when every weight is trained.

        A block saves an fp32 input and two outputs for each of its two norms, and four tensors of its gated MLP.
        """
        block = 2 * self.hidden * 4 + 4 * (self.hidden + self.mlp) * item_bytes
        mixing = sum(layer.graph_per_token * item_bytes + layer.graph_fp32_per_token * 4 for layer in self.layers)
        return self.blocks * block + mixing
