"""The record of a pass through the model, from which a step's FLOPs are counted."""

from typing import NamedTuple


class Pass(NamedTuple):
    """How many times the model ran forward, and backward, over a range of positions."""

    positions: range
    forward: float
    backward: float = 0
    logits: float = 0  # the share of the positions that go through the LM head
