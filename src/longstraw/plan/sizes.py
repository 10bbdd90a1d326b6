"""Choosing the chunk size from a model's layers and the memory that is free."""

from longstraw.plan.layers import LayerPlan

# Both are indexed by "on a GPU". A CPU is fastest while a chunk's tensors stay in its cache; a GPU needs
# thousands of tokens to hide the launch of each kernel.
LARGEST_CHUNK = {False: 512, True: 8192}
PAGE_SIZE = {False: 4096, True: 32768}
SMALLEST_CHUNK = 64


def choose_chunk_size(plan: LayerPlan, item_bytes: int, spare_bytes: int, swept_tokens: int, on_gpu: bool) -> int:
    """The largest power of two that fits `spare_bytes`, or else the one that needs least.

    A chunk needs twice its graph, for logits and temporaries. A smaller one leaves more boundaries to keep.
    """

    def needed(chunk: int) -> int:
        boundaries = swept_tokens // chunk * plan.boundary_bytes(item_bytes)
        return 2 * chunk * plan.graph_bytes_per_token(item_bytes) + boundaries

    sizes = [2**power for power in range(SMALLEST_CHUNK.bit_length() - 1, LARGEST_CHUNK[on_gpu].bit_length())]
    return max((size for size in sizes if needed(size) <= spare_bytes), default=min(sizes, key=needed))
