"""Dynamic sampling: which prompts make up a batch, while `filter_groups` replaces some of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, did_you_mean
from longstraw.rewards.conventions import TOTAL
from longstraw.rollouts.group import Group, known_rewards, mean_reward

_REPLACEMENTS_PER_GROUP = 10


@dataclass
class Lineup:
    """The prompt in each place of a batch, by its number. A replacement gets the next number, and the same place."""

    filter_groups: str | None
    numbers: list[int]
    replacements_left: int = 0
    replaced_rewards: list[float | None] = field(default_factory=list)  # the mean of each group that was replaced

    @classmethod
    def new(cls, config: LongStrawConfig, size: int) -> Self:
        most = _REPLACEMENTS_PER_GROUP * size if config.max_filtered_groups is None else config.max_filtered_groups
        return cls(config.filter_groups, list(range(size)), most if config.filter_groups else 0)

    @property
    def num_taken(self) -> int:
        """How many prompts the batch has taken so far."""
        return len(self.numbers) + len(self.replaced_rewards)

    def rounds(self, places: Iterable[int], groups: Mapping[int, Group], is_first_batch: bool) -> Iterator[list[int]]:
        """Yield the numbers of the prompts in these places, and then again of those in any place that `holds` a group.

        After each round, `groups` must have its groups. A held one that is left without a replacement comes again.
        """
        places = list(places)
        while places:
            yield [self.numbers[place] for place in places]
            if is_first_batch:
                self._require_name([groups[self.numbers[place]] for place in places])
            places = [place for place in places if self.holds(groups[self.numbers[place]])]
            for place in places[: self.replacements_left]:
                replaced = groups[self.numbers[place]]
                self.numbers[place] = self.num_taken
                self.replaced_rewards.append(_mean_of_first_draw(replaced))
                self.replacements_left -= 1

    def holds(self, group: Group) -> bool:
        """Return whether a group is not to be trained on in this round, as it may be replaced."""
        return self.replacements_left > 0 and self.is_flat(group)

    def is_flat(self, group: Group) -> bool:
        """Return whether a group's filtered values are all equal. One that has none is judged by its total rewards."""
        filtered = known_rewards(group.scores.values_of(self.filter_groups or TOTAL) or ())
        values = filtered or known_rewards(group.rewards)
        return all(value == values[0] for value in values)

    def metrics(self, batch: Sequence[Group]) -> dict[str, Any]:
        """Return what the filter has done. The other metrics see only the groups that it has left."""
        if not self.filter_groups:
            return {}
        return {
            "filter/replaced_groups": len(self.replaced_rewards),
            "filter/unreplaced_groups": sum(map(self.is_flat, batch)),
            "filter/reward": mean_reward([*self.replaced_rewards, *map(_mean_of_first_draw, batch)]),
        }

    def _require_name(self, groups: Sequence[Group]) -> None:
        """Raise if no group has what is filtered on. That of a failed episode has nothing."""
        name = self.filter_groups
        if not name or self.replaced_rewards:
            return
        scored = [group for group in groups if known_rewards(group.rewards)]
        if scored and all(group.scores.values_of(name) is None for group in scored):
            raise unknown_filter(name, [*scored[0].scores.by_function, *scored[0].scores.logged_columns])


def unknown_filter(name: str, known: Sequence[str]) -> UserError:
    return UserError(
        f"filter_groups is '{name}', which is no reward and no key that one logs.{did_you_mean(name, known)} "
        f"Give one of {', '.join([TOTAL, *known])}."
    )


def _mean_of_first_draw(group: Group) -> float | None:
    return mean_reward(group.rewards[: group.first_drawn])
