"""Conversations: reading them into one form, rendering them as the model meets them, and parsing its responses.

In: `columns` and `messages`. Rendered: `encoder`, which uses `template`, `turns`, `quoting` and `token_tree`.
Out: `responses`. `live` does both for an episode, and `version1` serves the runs of an earlier `parser_version`.

A *notice* is a sentence about a row that a warning will report, such as "'advantages' is ignored".
"""
