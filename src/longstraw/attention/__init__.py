"""The operations that mix tokens: dense and sparse attention over pages, and the gated delta rule.

`paged` and `sparse` are where a layer enters. Their kernels are in `dense` and `selected`, and those of decoding in
`decode`. `merge` joins partial results by their log-sum-exp (LSE).
"""
