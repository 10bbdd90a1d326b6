"""Collecting a step's groups: their responses, sampled or supplied, and their rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from longstraw.context import RunContext
from longstraw.engine.batch import Prompts
from longstraw.engine.decode.sample import Response
from longstraw.engine.decode.sampling import noise_key
from longstraw.rewards.conventions import Scores
from longstraw.rollouts.group import Group
from longstraw.rollouts.prompt_specs import PromptSpecs
from longstraw.rollouts.scoring import Draw, RewardStage, entry

FLAT_GROUPS_BEFORE_WARNING = 10


@dataclass
class Counts:
    tokens_seen: int = 0
    flat_groups: int = 0  # in a row


class Collector:
    def __init__(self, context: RunContext, judge: RewardStage | None) -> None:
        """Only the leader has a judge."""
        self._context, self._config, self._world, self._judge = context, context.config, context.world, judge
        self._step = self._counted_step = 0
        self.counts = Counts()
        self._briefs: PromptSpecs = {}
        self._sampled_before: dict[str, Any] = {}
        self.groups: dict[int, Group] = {}  # by the example's place in the batch
        self._unfinished: dict[int, Group] = {}

    def begin(self, step: int, briefs: PromptSpecs) -> None:
        """A step that is redone keeps the groups that it has, so that no reward is asked twice."""
        if step != self._step:
            self.groups, self._step = {}, step
        self._briefs = briefs
        self._sampled_before = self._world.world_group.broadcast_json(self._judge and self._judge.sampled_before())
        for group in self.groups.values():  # replayed in other blocks, they would differ by rounding
            group.old_logprobs.clear()
            group.entropy.clear()

    def collect(self, prompts: Prompts, places: Sequence[int]) -> dict[int, Group]:
        """These prompts sample as one batch. So do those that go on to draw more, while their rewards are equal."""
        new = [place for place in places if place not in self.groups]
        self._add([(place, 0, None) for place in new if self._briefs[place].is_supplied and not self._drawn(place)])
        while keys := {place: own for place in new if (own := self._next_keys(place))}:
            self._add(self._sample(prompts, keys))
            for place in keys:
                self._unfinished[place].state_bytes = prompts.state_bytes(place)
        self.groups |= {place: self._unfinished.pop(place) for place in new}
        return {place: self.groups[place] for place in places}

    def finish(self, own: Sequence[int]) -> None:
        """Once this team has collected its `own` places. Afterwards every rank has all groups."""
        self._world.finish_calls_on_rank0(self._answer)
        self.exchange(own)
        for group in self.groups.values() if self._counted_step != self._step else ():
            self.counts.tokens_seen += sum(group.brief.tokens + len(response.ids) for response in group.responses)
            self._watch_for_flat_groups(group)
        self._counted_step = self._step

    def exchange(self, own: Sequence[int]) -> None:
        if self._world.layout.dp_size > 1:
            teams = self._world.all_gather_replicas([[place, self.groups[place].as_record()] for place in own])
            self.restore({place: record for records in teams for place, record in records})

    def restore(self, records: Mapping[int, Mapping[str, Any]]) -> None:
        device = next(self._context.model.parameters()).device
        self.groups = {n: Group.of_record(records[n], brief, device) for n, brief in self._briefs.items() if records}

    def _drawn(self, place: int) -> int:
        return len(self._unfinished[place].responses) if place in self._unfinished else 0

    def _next_keys(self, place: int) -> list[int]:
        config, brief, drawn = self._config, self._briefs[place], self._drawn(place)
        if drawn and (self._unfinished[place].has_signal or brief.is_supplied):
            return []
        numbers = range(drawn, config.num_generations + min(drawn, config.max_extra_generations))
        return [noise_key(config.seed, self._step, brief.row, number) for number in numbers]

    def _sample(self, prompts: Prompts, keys: Mapping[int, list[int]]) -> list[Draw]:
        found = {place: self._sampled_before.get(entry("responses", place, self._drawn(place))) for place in keys}
        if missing := {place: own for place, own in keys.items() if found[place] is None}:
            found |= {place: [vars(one) for one in own] for place, own in prompts.sample(missing).items()}
        return [(place, self._drawn(place), own) for place, own in found.items()]

    def _add(self, draws: list[Draw]) -> None:
        masks = self._config.mask_truncated_completions
        answers = self._world.call_on_rank0(draws, self._answer) if draws else []
        for (place, drawn, _), judged in zip(draws, answers, strict=True):
            responses = [Response(**one) for one in judged["responses"]]
            trained = [i for i, one in enumerate(responses) if not (one.truncated and masks) and any(one.mask or [1])]
            group = Group(self._briefs[place], responses, Scores(**judged["scores"]), trained, len(responses))
            self._unfinished[place] = self._unfinished[place] + group if drawn else group

    def _answer(self, teams: list[Any]) -> list[Any]:
        assert self._judge is not None
        return self._judge(teams)

    def _watch_for_flat_groups(self, group: Group) -> None:
        self.counts.flat_groups = 0 if group.has_signal else self.counts.flat_groups + 1
        if self.counts.flat_groups != FLAT_GROUPS_BEFORE_WARNING:
            return
        if group.trained:
            cause = "equal rewards, so there is nothing to learn from them. Look at samples.jsonl: the task may be "
            cause += "too hard or solved, or the reward may not tell responses apart. For a hard one, set "
            cause += "max_extra_generations"
        else:
            cause = "nothing to train on: mask_truncated_completions left out every response. Raise "
            cause += "max_completion_length"
        self._context.monitor.warn(f"The last {self.counts.flat_groups} groups had {cause}.")
