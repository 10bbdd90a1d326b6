"""Collecting a step's groups: their responses, sampled or supplied, and their rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from longstraw.data.examples import Example
from longstraw.engine.sample import Response
from longstraw.engine.sampling import noise_key
from longstraw.objectives.grpo.rollouts import Group, scores_record, supplied_responses
from longstraw.objectives.interface import Journal
from longstraw.objectives.policy import Policy
from longstraw.objectives.prompts import Prompts
from longstraw.rewards.conventions import Scores
from longstraw.rewards.scoring import Scorer

FLAT_GROUPS_BEFORE_WARNING = 10


@dataclass
class Counts:
    tokens_seen: int = 0
    flat_groups: int = 0  # in a row


class Collector:
    """Each draw's responses and rewards go into the journal as they come, and are taken from it if they are there."""

    def __init__(self, policy: Policy, scorer: Scorer, journal: Journal) -> None:
        self._policy, self._config, self._scorer, self._journal = policy, policy.config, scorer, journal
        self._step, self.counts = 0, Counts()
        self._examples: Sequence[Example] = ()
        self.groups: dict[int, Group] = {}  # by the example's place in the batch
        self._unfinished: dict[int, Group] = {}

    def begin(self, step: int, examples: Sequence[Example]) -> None:
        """A step that is redone keeps the groups that it has, so that no reward is asked twice."""
        if step != self._step:
            self.groups, self._step, self._examples = {}, step, examples
        for group in self.groups.values():  # replayed in other blocks, they would differ by rounding
            group.old_logprobs.clear()
            group.entropy.clear()

    def collect(self, prompts: Prompts, places: Sequence[int]) -> dict[int, Group]:
        """These prompts sample as one batch. So do those that go on to draw more, while their rewards are equal."""
        new = [place for place in places if place not in self.groups]
        for place in new:
            if self._examples[place].rollouts and place not in self._unfinished:
                self._unfinished[place] = self._supplied(place)
        while keys := {place: own for place in new if (own := self._next_keys(place))}:
            for place, responses in self._sample(prompts, keys).items():
                drawn = self._group(self._examples[place], responses, self._score(place, responses))
                drawn.state_bytes = prompts.state_bytes(place)
                self._unfinished[place] = self._unfinished[place] + drawn if place in self._unfinished else drawn
        for place in new:
            group = self.groups[place] = self._unfinished.pop(place)
            self.counts.tokens_seen += sum(
                len(group.example.prompt_ids) + len(response.ids) for response in group.responses
            )
            self._watch_for_flat_groups(group)
        return {place: self.groups[place] for place in places}

    def _next_keys(self, place: int) -> list[int]:
        config, example, group = self._config, self._examples[place], self._unfinished.get(place)
        if group and (group.has_signal or example.rollouts):
            return []
        drawn = len(group.responses) if group else 0
        numbers = range(drawn, config.num_generations + min(drawn, config.max_extra_generations))
        return [noise_key(config.seed, self._step, example.row.index, number) for number in numbers]

    def _sample(self, prompts: Prompts, keys: Mapping[int, list[int]]) -> dict[int, list[Response]]:
        names = {place: self._entry("responses", place) for place in keys}
        if missing := {place: own for place, own in keys.items() if self._journal.recall(names[place]) is None}:
            drawn = prompts.sample(missing)
            self._journal.keep({names[place]: [vars(one) for one in own] for place, own in drawn.items()})
        return {place: [Response(**one) for one in self._journal.recall(name)] for place, name in names.items()}

    def _supplied(self, place: int) -> Group:
        example = self._examples[place]
        assert example.rollouts is not None
        responses = supplied_responses(example.rollouts)
        if not example.rollouts.are_scored:
            return self._group(example, responses, self._score(place, responses))
        ids = [response.ids for response in responses]
        scores = Scores(self._policy.tokenizer.batch_decode(ids, skip_special_tokens=True))
        scores.totals = [None if one.reward is None else float(one.reward) for one in example.rollouts.each]
        return self._group(example, responses, scores)

    def _score(self, place: int, responses: list[Response]) -> Scores:
        name, example, ids = self._entry("scores", place), self._examples[place], [one.ids for one in responses]
        if self._journal.recall(name) is None:
            with self._policy.monitor.phase("reward", len(responses), "responses"):
                scores = self._scorer.score(example.row, ids, self._policy.tokenizer, example.opens_thought)
                self._journal.keep({name: scores_record(scores)})
        return Scores(**self._journal.recall(name))

    def _entry(self, kind: str, place: int) -> str:
        """For the draw that this prompt is at."""
        return f"{kind}/{place}/{len(self._unfinished[place].responses) if place in self._unfinished else 0}"

    def _group(self, example: Example, responses: list[Response], scores: Scores) -> Group:
        masks = self._config.mask_truncated_completions
        trained = [i for i, one in enumerate(responses) if not (one.truncated and masks) and any(one.mask or [1])]
        return Group(example, responses, scores, trained, len(responses))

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
        self._policy.monitor.warn(f"The last {self.counts.flat_groups} groups had {cause}.")
