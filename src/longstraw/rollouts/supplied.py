"""The rollout source for rows that bring responses which another system sampled."""

from collections.abc import Mapping

from longstraw.config.settings import LongStrawConfig
from longstraw.data.examples import Example
from longstraw.data.supplied import SuppliedResponse
from longstraw.data.trajectory import Trajectory
from longstraw.rollouts.source import RolloutRequest, RolloutSource


class SuppliedRows(RolloutSource):
    """Takes each group from its row of the data."""

    needs_pages = False
    is_journalled = False

    @staticmethod
    def accepts(config: LongStrawConfig, example: Example) -> bool:
        return example.supplied is not None

    def begin(self, step: int, examples: Mapping[int, Example]) -> None:
        """Send the rows' responses from rank 0 to all ranks."""
        rows = []
        for number, example in examples.items():
            assert example.supplied is not None
            trajectories = [vars(_as_trajectory(response)) for response in example.supplied.each]
            rows.append([number, trajectories, example.supplied.are_scored])

        self._trajectories: dict[int, list[Trajectory]] = {}
        self._is_scored: dict[int, bool] = {}
        for number, trajectories, is_scored in self.context.world.world_group.broadcast_json(rows):
            self._trajectories[number] = [Trajectory(**fields) for fields in trajectories]
            self._is_scored[number] = is_scored

    def generate(self, requests: Mapping[int, RolloutRequest]) -> dict[int, list[Trajectory]]:
        return {number: self._trajectories[number] for number in requests}

    def gives_rewards(self, number: int) -> bool:
        return self._is_scored[number]


def _as_trajectory(supplied: SuppliedResponse) -> Trajectory:
    return Trajectory(
        ids=[int(token) for token in supplied.response],
        logprobs=supplied.logprobs or [],
        truncated=supplied.truncated,
        mask=supplied.mask,
        reward=None if supplied.reward is None else float(supplied.reward),
    )
