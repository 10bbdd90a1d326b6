"""The results of attention that a span's read keeps, so that its sweep need not attend forward again."""

from longstraw.specs.placement import Placement
from longstraw.state.pages import Tensors
from longstraw.state.tiers.base import Fetch, Slab
from longstraw.state.tiers.storage import Tiers

_ALL = slice(None)


class AttentionStore:
    """Holds each layer's results for each chunk, which is known by its offset in the span. Each is read back once."""

    def __init__(self, placement: Placement, tiers: Tiers) -> None:
        self._placement = placement
        self._tiers = tiers
        self._chunks: dict[int, dict[int, list[Slab]]] = {}  # keyed by offset, and then by layer
        self._on_the_way: dict[tuple[int, int], list[Fetch]] = {}

    def write(self, offset: int, layer: int, tensors: Tensors) -> None:
        """Store tensors that each have one batch row."""
        slabs = [self._tiers.allocate(self._placement, offset, tuple(each.shape), each.dtype) for each in tensors]
        for slab, tensor in zip(slabs, tensors, strict=True):
            slab.write(_ALL, tensor)
        self._chunks.setdefault(offset, {})[layer] = slabs

    def take(self, offset: int, layer: int) -> Tensors | None:
        """Return and forget a layer's results, or None if it has none. The next layer's arrive meanwhile."""
        layers = self._chunks.get(offset, {})
        if layer not in layers:
            return None
        fetches = self._on_the_way.pop((offset, layer), None) or [slab.read(_ALL) for slab in layers[layer]]
        del layers[layer]
        if layers:
            following = next(iter(layers))
            self._on_the_way[offset, following] = [slab.read(_ALL) for slab in layers[following]]
        return tuple(fetch() for fetch in fetches)

    def forget(self, offset: int) -> None:
        self._chunks.pop(offset, None)
        self._on_the_way.clear()

    def close(self) -> None:
        self._chunks.clear()
        self._on_the_way.clear()
