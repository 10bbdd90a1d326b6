"""How long an episode is taken to be, by the planner and for the decoder's rows. A longer one only takes longer."""

from typing import NamedTuple

from longstraw.config.settings import LongStrawConfig
from longstraw.specs.sizes import Sizes

_AGENT_TURNS = 4


class EpisodeShape(NamedTuple):
    turns: int
    drawn_tokens: int  # in all turns
    tool_tokens: int  # between all turns

    @classmethod
    def of(cls, config: LongStrawConfig) -> "EpisodeShape | None":
        """Return the planned episode, or None if each response is one turn."""
        if not (config.objective_spec.samples_responses and (config.runs_episodes or config.planned_turns)):
            return None
        turns = config.planned_turns or (_AGENT_TURNS if config.agent else 1)
        tool_tokens = (turns - 1) * config.planned_tool_tokens
        most_tokens = config.max_completion_length
        if config.agent or not config.runs_episodes:  # that limit is then each call's
            return cls(turns, turns * config.turn_tokens, tool_tokens)
        tool_tokens = min(tool_tokens, max(0, most_tokens - turns))
        drawn_tokens = turns * config.turn_tokens if config.planned_turns else most_tokens
        return cls(turns, min(drawn_tokens, most_tokens - tool_tokens), tool_tokens)

    @property
    def tokens(self) -> int:
        return self.drawn_tokens + self.tool_tokens

    def row_tokens(self, sizes: Sizes) -> int:
        """Return the most tokens of an episode that the decoder holds. Earlier ones lie in spans."""
        return min(self.tokens, max(sizes.page_size, sizes.replay_tokens))
