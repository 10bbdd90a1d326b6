"""Scoring episodes: the reward functions see whole conversations, and an agent or an environment may add its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from longstraw.agents.harness import Harness
from longstraw.agents.live import EpisodeContext, Finished
from longstraw.agents.loading import load_harness
from longstraw.config.settings import LongStrawConfig
from longstraw.data.conversation.responses import Response
from longstraw.data.episode import Episode
from longstraw.data.examples import Example
from longstraw.data.trajectory import Trajectory
from longstraw.rewards.conventions import Scores
from longstraw.rewards.scoring import PendingScores, Scorer, combined
from longstraw.rewards.user_code import UserModules


class EpisodeScorer(Scorer):
    """A scorer that also holds the harness, which shares its event loop and is closed with it."""

    def __init__(self, config: LongStrawConfig, given: Mapping[str, Any], modules: UserModules) -> None:
        """`given` has the tools or the agent that were passed in Python. Call `set_rewards` before any scoring."""
        super().__init__([], config)
        self.harness, self.harness_settings = load_harness(config, given, modules, self)

    def start_episodes(self, context: EpisodeContext, example: Example, group: Sequence[Finished]) -> PendingScores:
        """Begin to score a row's episodes. One that failed is shown to no reward, and has none."""
        responses = [self._response(context, example, each.trajectory) for each in group]
        episodes = [each.trajectory.episode for each in group if each.trajectory.episode]
        sound = [index for index, episode in enumerate(episodes) if not episode.failure]
        pending = None
        if sound and self.rewards:
            arguments = self._arguments(context, example, [group[index] for index in sound])
            pending = self.start_responses(example.row, [responses[index] for index in sound], arguments)
        return lambda: self._of_all(responses, episodes, sound, pending() if pending else Scores([]))

    def close(self) -> None:
        self.harness.close()
        super().close()

    def _of_all(self, responses: list[Response], episodes: list[Episode], sound: list[int], of_sound: Scores) -> Scores:
        """Return a group's scores from those of its `sound` episodes, with the rewards that the harness gave."""

        def spread(values: Sequence[Any]) -> list[Any]:
            by_index = dict(zip(sound, values, strict=False))
            return [by_index.get(index) for index in range(len(episodes))]

        scores = Scores([response.text for response in responses], totals=spread(of_sound.totals))
        scores.by_function = {reward.name: spread(of_sound.by_function.get(reward.name, ())) for reward in self.rewards}
        scores.logged_metrics = of_sound.logged_metrics
        scores.logged_columns = {name: spread(values) for name, values in of_sound.logged_columns.items()}
        for name in self.harness.reward_names:
            own = spread([episodes[index].own_rewards.get(name) for index in sound])
            scores.by_function[f"{name}_2" if name in scores.by_function else name] = own
            for index, reward in enumerate(own):
                scores.totals[index] = combined(sum, [scores.totals[index], reward])
        return scores

    def _response(self, context: EpisodeContext, example: Example, trajectory: Trajectory) -> Response:
        """Return an episode as a response. Its answer is that of its last turn, and its text holds no tool's result."""
        episode, parser = trajectory.episode, context.chat.parser
        assert episode is not None
        if context.config.rollout_func:
            return parser.parse(trajectory.ids, example.prompt_end, example.row.template_options.get("tools"))
        turns = [episode.messages[index] for index in episode.trained_messages]
        last = turns[-1] if turns else {"role": "assistant", "content": ""}
        messages = episode.messages[episode.trained_messages[0] :] if turns else [last]
        drawn = parser.parse(episode.branches.drawn)
        return replace(drawn, ids=trajectory.ids, answer=last["content"], parsed=last, message=last, messages=messages)

    def _arguments(self, context: EpisodeContext, example: Example, group: Sequence[Finished]) -> dict[str, list[Any]]:
        """Return what reward functions get for each episode, beside the row's columns."""
        by_episode = []
        for finished in group:
            episode = finished.trajectory.episode
            assert episode is not None
            columns = finished.columns
            by_episode.append(
                self.harness.restored_columns(context, example.row, episode) if columns is None else columns
            )
        return {name: [own.get(name) for own in by_episode] for name in by_episode[0]}


def harness_of(scorer: Scorer | None) -> Harness | None:
    return scorer.harness if isinstance(scorer, EpisodeScorer) else None
