"""The operations that mix tokens: dense, sparse and compressed attention over pages, and two recurrences.

A layer enters attention at `paged`, `sparse` or `compressed`. Their kernels are in `dense` and `selected`, and those of
decoding in `decode`. `merge` joins partial results by their log-sum-exp (LSE). The recurrences are `delta_rule` and
`state_space`.
"""
