"""The state that a read keeps: pages (the KV cache), recurrent state, their gradients, and the tiers that hold them."""
