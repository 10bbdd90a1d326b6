"""GRPO's present batch of groups, as every rank has it: its prompts, its rounds of collecting, and its state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from longstraw.context import RunContext
from longstraw.engine.episodes.batch import EpisodeBatch
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.prompt import Prompt
from longstraw.objectives.grpo.supply import BatchSupply
from longstraw.rollouts.collector import Collector
from longstraw.rollouts.filtering import Lineup
from longstraw.rollouts.group import Group
from longstraw.rollouts.prompt_specs import local_paths


class GroupBatch:
    """A batch is collected in its first step. It has `steps_per_generation` parts, each of which is one step's, and is
    gone through `num_iterations` times. A prompt's number is its example's place among those that the batch has taken.

    All ranks make the same calls, and only rank 0 has a `supply`.
    """

    def __init__(self, context: RunContext, collector: Collector, supply: BatchSupply | None) -> None:
        self.collector = collector
        self._supply = supply
        self._config = context.config
        self._world = context.world
        self.first_step = 1 - self._config.steps_per_batch
        self.lineup = Lineup.new(self._config, 0)
        self._records: dict[int, Any] = {}  # of the groups that have not changed since they were last recorded

    @property
    def next_first_step(self) -> int:
        return self.first_step + self._config.steps_per_batch

    def enter(self, step: int, size: int) -> None:
        """Turn to `step`. If a new batch begins with it, rank 0 knows its `size`."""
        if step == self.next_first_step:
            self._begin(step, self._world.world_group.broadcast_json(size))
        elif step == self.first_step:  # the step is being redone
            self._begin(step, len(self.lineup.numbers))
        self.collector.renew_old_scores()

    def places_of(self, part: int) -> range:
        size = len(self.lineup.numbers) // self._config.steps_per_generation
        return range(part * size, (part + 1) * size)

    def groups(self, places: Iterable[int] | None = None) -> list[Group]:
        """Return the groups in these places, or else in all."""
        numbers = self.lineup.numbers if places is None else [self.lineup.numbers[place] for place in places]
        return [self.collector.groups[number] for number in numbers]

    def rounds(self, places: Iterable[int]) -> Iterator[dict[int, PromptPath]]:
        """Yield this rank's prompts in these places, and then those that replace filtered ones. `collect` them all."""
        for numbers in self.lineup.rounds(places, self.collector.groups, is_first_batch=self.first_step == 1):
            paths = self._begin_round(numbers)
            yield paths
            self.collector.finish()
            self.collector.all_gather(list(paths))
            for number in numbers:
                self._records.pop(number, None)

    def collect(
        self, wave: Sequence[int], prompts: Mapping[int, Prompt], episodes: EpisodeBatch | None = None
    ) -> dict[int, Group]:
        """Return a wave's groups, but for those that `filter_groups` may replace."""
        if self._supply:
            self._supply.attend()
        groups = self.collector.collect(wave, prompts, episodes)
        return {number: group for number, group in groups.items() if not self.lineup.holds(group)}

    def state(self, step: int) -> dict[str, Any]:
        """Return the state after `step`, on rank 0. Between the steps on one batch, it includes the groups."""
        assert self._supply is not None
        if step + 1 == self.next_first_step:
            return {"groups": [], "position": self._supply.position(is_batch_over=True)}
        for number in set(self.lineup.numbers) - self._records.keys():
            self._records[number] = self.collector.groups[number].as_record()
        return {
            "groups": [self._records[number] for number in self.lineup.numbers],
            "position": self._supply.position(is_batch_over=False),
            "first_step": self.first_step,
            "lineup": asdict(self.lineup),
            "rows": self._supply.tags,
            "reward_code": self.collector.reward_code,
        }

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        """Go on after `step`. A checkpoint of version 0.1.0 has only the groups, as all else followed from the step."""
        first_step = state.get("first_step", step - (step - 1) % self._config.steps_per_batch)
        has_same_rows = self._world.world_group.broadcast_json(self._supply and self._supply.restore(state, first_step))
        if not (state["groups"] and has_same_rows):
            self.first_step = step + 1 - self._config.steps_per_batch
            return
        self.first_step = first_step
        self.collector.begin(first_step)
        self._adopt(state.get("lineup") or asdict(Lineup.new(self._config, len(state["groups"]))), state["groups"])
        self.collector.note_scored_by(state.get("reward_code"))

    def _begin(self, first_step: int, size: int) -> None:
        self.first_step = first_step
        self.lineup = Lineup.new(self._config, size)
        self._records = {}
        self.collector.begin(first_step)
        if self._config.vllm_server_base_url:
            collected = self._supply and self._supply.collected
            whole = collected and [asdict(collected.lineup), collected.groups]
            self._adopt(*self._world.world_group.broadcast_json(whole))

    def _adopt(self, lineup: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> None:
        """Take a batch that is whole already, with the record of the group in each place."""
        self.lineup = replace(Lineup(**lineup), replacements_left=0)  # even if new scores make a group flat
        self._begin_round(self.lineup.numbers)
        self.collector.restore(dict(zip(self.lineup.numbers, records, strict=True)))

    def _begin_round(self, numbers: Sequence[int]) -> dict[int, PromptPath]:
        if self.lineup.replaced_rewards:  # in such a call, a fault in the data leaves the ranks able to save
            self._world.call_on_rank0(self.lineup.num_taken, self._take_replacements)
        examples = self._supply.examples() if self._supply else ()
        return local_paths(self.collector.begin_round(numbers, examples), self._world)

    def _take_replacements(self, counts: list[int]) -> list[None]:
        assert self._supply is not None
        self._supply.examples(at_least=counts[0])
        return [None] * len(counts)
