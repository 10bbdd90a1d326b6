"""How many numbers the engine works on at once, where the whole would be too large.

Tables are indexed by "on a GPU". A CPU wants a tile in its cache; a GPU needs enough work to hide each launch.
"""

LOGITS_PER_BLOCK = 2**25  # in the model's type, with a graph
LOGITS_PER_TILE = {False: 2**20, True: 2**24}  # of a block, in fp32
INDEX_SCORES_PER_TILE = {False: 2**21, True: 2**27}
GATHERED_PER_TILE = {False: 2**22, True: 2**27}  # the latents that sparse attention selected
UNFUSED_SCORES_PER_TILE = 2**24
DECODE_GROWTH = 128  # tokens by which the responses' own state is extended when full
KEY_BLOCK = 64  # tokens that sparse sampling ranks as one
