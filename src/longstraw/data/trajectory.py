"""The one record of a response, wherever it was sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from longstraw.data.episode import Episode


@dataclass
class Trajectory:
    """The tokens that follow a prompt, with all that training needs to know about them."""

    ids: list[int] = field(default_factory=list)  # including the end token, if one was drawn
    logprobs: list[float] = field(default_factory=list)  # the sampler's, one for each token; empty if unknown
    truncated: bool = False  # it reached the length limit without ending
    mask: list[int] | None = None  # 0 at each token that the model did not write; None if it wrote all
    # How many optimizer steps the sampler's weights had taken, or None if unknown. On-policy at step n, it is n - 1.
    weights_version: int | None = None
    reward: float | None = None  # None until it is scored, or if no reward applies to it
    episode: Episode | None = None  # with one, the tokens that are trained are its branches'
    server: int | None = None  # the number of the server that sampled it, if one did
    has_raw_logprobs: bool = False  # they are from before the temperature

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], default_version: int | None = None, reward: float | None = None
    ) -> Self:
        """Read what `as_record` wrote. Records of version 0.1.0 have no `weights_version`, and get the default."""
        return cls(
            ids=record["ids"],
            logprobs=record["logprobs"],
            truncated=record["truncated"],
            mask=record["mask"],
            weights_version=record.get("weights_version", default_version),
            reward=reward,
            episode=Episode.from_record(record["episode"]) if "episode" in record else None,
            server=record.get("server"),
            has_raw_logprobs=record.get("has_raw_logprobs", False),
        )

    def as_record(self) -> dict[str, Any]:
        """Return the JSON that journals and checkpoints store. They hold the reward elsewhere."""
        record = {
            "ids": self.ids,
            "logprobs": self.logprobs,
            "truncated": self.truncated,
            "mask": self.mask,
            "weights_version": self.weights_version,
        }
        if self.server is not None:
            record |= {"server": self.server, "has_raw_logprobs": self.has_raw_logprobs}
        return {**record, "episode": self.episode.as_record()} if self.episode else record

    @property
    def loss_mask(self) -> list[int]:
        """Return 1 for each token that counts in the loss, and 0 for the others."""
        return self.mask or [1] * len(self.ids)
