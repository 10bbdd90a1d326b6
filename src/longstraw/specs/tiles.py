"""Tile sizes: how many elements the engine works on at once, where a whole tensor would be too large.

Tables are indexed by `on_gpu`. A CPU needs a tile to fit in its cache, and a GPU needs enough work to hide each launch.
"""

from longstraw.specs.arithmetic import round_up

LOGITS_PER_BLOCK = 2**25  # a block's logits are held in the model's dtype, with an autograd graph
LOGITS_PER_TILE = {False: 2**20, True: 2**24}  # the part of a block that is widened to fp32 at once
INDEX_SCORES_PER_TILE = {False: 2**21, True: 2**27}
FLOATS_PER_FUSED_SCORE = 8  # what a score of a fused indexer takes, until its tile's top-k is found
GATHERED_PER_TILE = {False: 2**22, True: 2**27}  # elements of the latents that sparse attention selected
EXPANDED_PER_TILE = {False: 2**22, True: 2**27}  # elements of the keys that latents expand to
UNFUSED_SCORES_PER_TILE = 2**24
DECODE_BLOCK = {False: 128, True: 256}  # tokens in a block of the decoder's pool
KEY_BLOCK = 64  # tokens that sparse sampling ranks as one block


def decode_block_tokens(row_tokens: int, on_gpu: bool) -> int:
    """Return the tokens in a block of the decoder's pool, for rows of up to `row_tokens`."""
    return min(DECODE_BLOCK[on_gpu], round_up(row_tokens, 16))
