"""Collecting a step's groups: trajectories from each prompt's rollout source, and their rewards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from longstraw.context import RunContext
from longstraw.data.examples import Example
from longstraw.data.trajectory import Trajectory
from longstraw.engine.episodes.batch import EpisodeBatch
from longstraw.engine.prefixes import PromptPath
from longstraw.engine.prompt import Prompt
from longstraw.records.journal import responses_key
from longstraw.rewards.code_digests import CodeDigests, changed_rewards
from longstraw.rewards.conventions import Scores
from longstraw.rollouts.group import Group
from longstraw.rollouts.prompt_specs import PromptSpec, PromptSpecs, broadcast_specs
from longstraw.rollouts.registry import SOURCES, choose_source
from longstraw.rollouts.scoring import Draw, RewardStage
from longstraw.rollouts.source import RolloutRequest, RolloutSource


class Collector:
    """Holds the groups of the current batch, by the prompt's number. Every rank has one."""

    def __init__(
        self,
        context: RunContext,
        reward_stage: RewardStage | None,
        sources: Mapping[str, RolloutSource] | None = None,
        document_tokens: Callable[[Example, PromptPath], int] = lambda example, path: 0,
    ) -> None:
        """Only rank 0 has a reward stage. `sources` replace those of the same names."""
        self._document_tokens = document_tokens
        self._context = context
        self._world = context.world
        self._reward_stage = reward_stage
        self._runner = reward_stage.runner if reward_stage else None
        self._sources = {name: source(context, self._runner) for name, source in SOURCES.items()} | dict(sources or {})
        self._step = 0
        self._specs: PromptSpecs = {}  # of the present round
        self._journalled: dict[str, Any] = {}  # trajectories from an earlier attempt at this step
        self._unfinished: dict[int, Group] = {}  # these may still draw more
        self._has_old_scores = False  # the groups are a checkpoint's, and a reward's code has changed since
        self.groups: dict[int, Group] = {}

    def begin(self, step: int) -> None:
        """Start the batch of `step`. A step that is redone keeps its groups, so that no reward is asked for twice."""
        if step != self._step:
            self.groups.clear()
            self._step = step
        for group in self.groups.values():  # replayed in smaller blocks, these would differ by rounding
            group.old_logprobs.clear()
            group.entropy.clear()

    def begin_round(self, numbers: Sequence[int], examples: Sequence[Example]) -> PromptSpecs:
        """Turn to these prompts of the batch, and return their specs. Only rank 0 has the batch's `examples`."""
        self._specs = broadcast_specs(self._specs_of(numbers, examples) if examples else {}, self._world)
        journalled = None
        if self._reward_stage:
            new = [number for number in numbers if number not in self.groups]
            journalled = self._reward_stage.begin(self._step, examples, new)
        self._journalled = self._world.world_group.broadcast_json(journalled)
        for name, source in self._sources.items():
            own = [number for number, spec in self._specs.items() if spec.source == name]
            if own:
                source.begin(self._step, {number: examples[number] for number in own} if examples else {})
        for number in self._specs.keys() & self.groups.keys():
            self.groups[number].spec = self._specs[number]
        return self._specs

    @property
    def samples_per_prompt(self) -> int:
        """Return how many responses a prompt samples from its pages at once, or 0 if none has any left to sample."""
        if any(self.needs_pages(number) for number in self._specs):
            return self._context.config.num_generations
        return 0

    def needs_pages(self, number: int) -> bool:
        """Return whether this prompt must be read before it is collected."""
        return number not in self.groups and self._source_of(number).needs_pages

    def collect(
        self, wave: Sequence[int], prompts: Mapping[int, Prompt], episodes: EpisodeBatch | None = None
    ) -> dict[int, Group]:
        """Return the scored group of each prompt in `wave`. `prompts` has at least those that need pages.

        A source gets all of its prompts in one call, and is called again for those whose rewards are all equal.
        Episodes need no `prompts`, and are read into the tree of `episodes`.
        """
        new = [number for number in wave if number not in self.groups]
        for source in self._sources.values():
            own = [number for number in new if self._source_of(number) is source]
            while requests := self._next_requests(source, own, prompts, episodes):
                self._add(source, requests, self._generate(source, requests))
        for number in new:
            self.groups[number] = self._unfinished.pop(number)
        for number, prompt in prompts.items():
            self.groups[number].state_bytes = prompt.state_bytes
        if episodes and new:
            self.groups[new[0]].state_bytes = episodes.state_bytes
        return {number: self.groups[number] for number in wave}

    def finish(self) -> None:
        """Call once this rank has collected its prompts. Rank 0 goes on scoring until all the others have too."""
        self._world.finish_calls_on_rank0(self._serve_on_rank0)

    def all_gather(self, local: Sequence[int]) -> None:
        """Give every rank the round's groups. `local` numbers those of this data-parallel rank."""
        if self._world.layout.dp_size == 1:
            return
        records: dict[int, Any] = {}
        for pairs in self._world.all_gather_replicas([[number, self.groups[number].as_record()] for number in local]):
            records.update(pairs)
        self.restore(records)

    def restore(self, records: Mapping[int, Mapping[str, Any]]) -> None:
        """Take groups of the round's prompts from their records."""
        device = next(self._context.model.parameters()).device
        for number, record in records.items():
            self.groups[number] = Group.from_record(record, self._specs[number], self._default_version(number), device)

    @property
    def reward_code(self) -> dict[str, CodeDigests]:
        """Return the digests of the rewards' code. Only rank 0 has them."""
        return self._reward_stage.reward_code if self._reward_stage else {}

    def note_scored_by(self, reward_code: Mapping[str, CodeDigests] | None) -> None:
        """Take note of the code that scored the restored groups. All ranks must call this together."""
        has_changed = bool(self.groups and changed_rewards(reward_code, self.reward_code))
        self._has_old_scores = self._world.world_group.broadcast_json(has_changed)

    def renew_old_scores(self) -> None:
        """Score the restored groups again if a reward has changed. All ranks must call this together.

        Their `old_logprobs` are kept, so the loss still weighs each token against the weights that sampled it.
        """
        if not self._has_old_scores:
            return
        draws = []
        for number, group in self.groups.items():
            if not self._source_of(number).gives_rewards(number):
                trajectories = [trajectory.as_record() for trajectory in group.trajectories]
                draws.append(Draw(number=number, drawn=0, trajectories=trajectories, rewards=None, is_journalled=False))
        # Every replica asks for every group. The journal has the scores after the first, so each is scored once.
        for draw, record in zip(draws, self._world.call_on_rank0(draws, self._score_on_rank0), strict=True):
            group = self.groups[draw["number"]]
            scored = self._scored_group(draw["number"], group.trajectories, Scores(**record))
            self.groups[draw["number"]] = replace(group, trajectories=scored.trajectories, scores=scored.scores)
        self._has_old_scores = False

    def _specs_of(self, numbers: Sequence[int], examples: Sequence[Example]) -> PromptSpecs:
        """Find what these prompts share."""
        specs = {}
        trie = self._context.prefix_trie(examples[number].prompt_ids for number in numbers)
        for index, path in trie.paths().items():
            number = numbers[index]
            example = examples[number]
            source = choose_source(self._context.config, example)
            document_tokens = self._document_tokens(example, path)
            specs[number] = PromptSpec(
                path, example.row.index, source, document_tokens, example.key, example.label(number)
            )
        return specs

    def _source_of(self, number: int) -> RolloutSource:
        return self._sources[self._specs[number].source]

    def _default_version(self, number: int) -> int | None:
        """Return the weights' version for a record that has none: those were either sampled here or supplied."""
        return self._step - 1 if self._source_of(number).needs_pages else None

    def _next_requests(
        self,
        source: RolloutSource,
        numbers: Sequence[int],
        prompts: Mapping[int, Prompt],
        episodes: EpisodeBatch | None,
    ) -> dict[int, RolloutRequest]:
        requests = {}
        for number in numbers:
            group = self._unfinished.get(number)
            drawn = len(group.trajectories) if group else 0
            if group is None or (not group.has_signal and source.can_draw_more(drawn)):
                on_ready = partial(self._start_scoring, number, drawn)
                requests[number] = RolloutRequest(self._specs[number], prompts.get(number), drawn, episodes, on_ready)
        return requests

    def _start_scoring(self, number: int, drawn: int, trajectories: list[Trajectory]) -> None:
        source = self._source_of(number)
        if self._reward_stage and source.is_journalled and not source.needs_pages:  # its other groups may take hours
            self._reward_stage.keep(number, drawn, trajectories)
        if self._reward_stage and not source.gives_rewards(number):
            self._reward_stage.start(number, drawn, trajectories)

    def _generate(self, source: RolloutSource, requests: Mapping[int, RolloutRequest]) -> dict[int, list[Trajectory]]:
        """Take each request's trajectories from the journal, or else from the source."""
        generated = {}
        missing = {}
        for number, request in requests.items():
            records = self._journalled.get(responses_key(request.spec.label, request.drawn))
            if records is None:
                missing[number] = request
            else:
                version = self._default_version(number)
                generated[number] = [Trajectory.from_record(record, version) for record in records]
        if missing:
            generated |= source.generate(missing)
        return generated

    def _add(
        self, source: RolloutSource, requests: Mapping[int, RolloutRequest], generated: Mapping[int, list[Trajectory]]
    ) -> None:
        """Have rank 0 score the new trajectories, and add them to their groups."""
        draws = []
        for number, request in requests.items():
            trajectories = generated[number]
            draw = Draw(
                number=number,
                drawn=request.drawn,
                trajectories=[trajectory.as_record() for trajectory in trajectories],
                rewards=None,
                is_journalled=source.is_journalled,
            )
            if source.gives_rewards(number):
                draw["rewards"] = [trajectory.reward for trajectory in trajectories]
            draws.append(draw)

        for number, record in zip(requests, self._world.call_on_rank0(draws, self._score_on_rank0), strict=True):
            group = self._scored_group(number, generated[number], Scores(**record))
            if number in self._unfinished:
                self._unfinished[number].extend(group)
            else:
                self._unfinished[number] = group

    def _scored_group(self, number: int, trajectories: Sequence[Trajectory], scores: Scores) -> Group:
        masks_truncated = self._context.config.mask_truncated_completions
        scored = []
        trained = []
        for index, (trajectory, reward) in enumerate(zip(trajectories, scores.totals, strict=True)):
            scored.append(replace(trajectory, reward=reward))
            has_failed = trajectory.episode is not None and trajectory.episode.failure is not None
            if any(trajectory.loss_mask) and not (masks_truncated and trajectory.truncated) and not has_failed:
                trained.append(index)
        return Group(self._specs[number], scored, scores, trained, first_drawn=len(scored))

    def _serve_on_rank0(self, requests_by_rank: list[Any]) -> list[Any]:
        """Serve the replicas that still collect. They all run episodes, or else all have draws to score."""
        if self._runner and any(isinstance(request, dict) for request in requests_by_rank):
            return self._runner.serve(requests_by_rank)
        return self._score_on_rank0(requests_by_rank)

    def _score_on_rank0(self, draws_by_rank: list[Any]) -> list[Any]:
        assert self._reward_stage is not None
        return self._reward_stage.score(draws_by_rank)
