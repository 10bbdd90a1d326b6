"""The operations that mix tokens: dense and sparse attention over pages, and the gated delta rule.

`paged` and `sparse` are where a layer enters. A `kernel` computes attention over one page, `select` chooses one, and
`merge` joins the pages' results by their log-sum-exp (LSE).
"""
