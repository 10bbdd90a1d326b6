"""The results of attention that a span's read keeps, so that its sweep need not attend forward again."""

from longstraw.snapshots.record import Part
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
        self._parts: dict[int, dict[int, Part]] = {}  # of the chunks that a snapshot has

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

    def parts(self) -> dict[str, Part]:
        """Return what it holds between two chunks, for a snapshot."""
        parts: dict[str, Part] = {}
        for offset, layers in self._chunks.items():
            if offset not in self._parts:
                self._parts[offset] = {layer: self._tiers.part_of(slabs, _ALL) for layer, slabs in layers.items()}
            parts |= {f"{offset}/{layer}": part for layer, part in self._parts[offset].items()}
        return parts

    def restore(self, parts: dict[str, Part]) -> None:
        """Take a snapshot's results for the chunks that this store has a place for."""
        for name, part in parts.items():
            offset, layer = map(int, name.split("/"))
            if offset < self._placement.shape.tokens:
                self.write(offset, layer, tuple(part.load(self._tiers.device)))
                self._parts.setdefault(offset, {})[layer] = part

    def forget(self, offset: int) -> None:
        self._parts.pop(offset, None)
        self._chunks.pop(offset, None)
        self._on_the_way.clear()

    def close(self) -> None:
        self._chunks.clear()
        self._parts.clear()
        self._on_the_way.clear()
