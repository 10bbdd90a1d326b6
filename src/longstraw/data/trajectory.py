"""The one record of a response, wherever it was sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass
class Trajectory:
    """The tokens that follow a prompt, with all that training needs to know about them."""

    ids: list[int] = field(default_factory=list)  # including the end token, if one was drawn
    logprobs: list[float] = field(default_factory=list)  # the sampler's, one for each token; empty if unknown
    truncated: bool = True  # it reached the length limit without ending
    mask: list[int] | None = None  # 0 at each token that the model did not write; None if it wrote all
    weights_version: int | None = None  # optimizer steps behind the weights that sampled it; None if unknown
    reward: float | None = None  # None until it is scored, or if no reward applies to it

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], weights_version: int | None = None, reward: float | None = None
    ) -> Self:
        return cls(record["ids"], record["logprobs"], record["truncated"], record["mask"], weights_version, reward)

    def as_record(self) -> dict[str, Any]:
        """Return the JSON that journals and checkpoints store. They hold the reward and the step elsewhere."""
        return {"ids": self.ids, "logprobs": self.logprobs, "truncated": self.truncated, "mask": self.mask}

    @property
    def loss_mask(self) -> list[int]:
        """Return 1 for each token that counts in the loss, and 0 for the others."""
        return self.mask or [1] * len(self.ids)
