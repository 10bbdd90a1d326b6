"""The settings of episodes, in which the model takes several turns."""

from longstraw.config.fields import MAX_CONTEXT_LENGTH, MAX_COUNT, Number, SettingsGroup, Text, Texts, Whole, setting
from longstraw.config.traits import Command, Trait

_USING_EPISODES = Command.PLANNING | Command.EVAL


class AgentFields(SettingsGroup):
    tools: Texts | None = setting(
        None,
        "The functions that the model may call, each as file.py:name or module:name. A name may also be a list's.",
        min_length=1,
        scope="rollouts",
        traits=Trait.PATH | Trait.HARNESS,
        affects=_USING_EPISODES,
    )
    environment_factory: Text | None = setting(
        None,
        "What makes an episode's environment, whose public methods are tools, as file.py:name or module:name.",
        scope="rollouts",
        traits=Trait.PATH | Trait.HARNESS,
        affects=_USING_EPISODES,
    )
    rollout_func: Text | None = setting(
        None,
        "A function that returns the ids of a step's completions, as file.py:name or module:name.",
        scope="rollouts",
        traits=Trait.PATH | Trait.HARNESS,
        affects=_USING_EPISODES,
    )
    agent: Text | None = setting(
        None,
        "A function that runs one episode against an OpenAI-compatible endpoint, as file.py:name or module:name.",
        scope="rollouts",
        traits=Trait.PATH | Trait.HARNESS,
        affects=_USING_EPISODES,
    )
    max_tool_calling_iterations: Whole | None = setting(
        None,
        "The most turns of an episode whose tool calls are run. Unset: no limit.",
        ge=0,
        scope="rollouts",
        affects=_USING_EPISODES,
    )
    max_turn_length: Whole | None = setting(
        None,
        "The most tokens that the model may draw in one turn. Unset: max_completion_length.",
        ge=1,
        le=MAX_CONTEXT_LENGTH,
        scope="rollouts",
        affects=_USING_EPISODES,
    )
    max_tool_response_length: Whole | None = setting(
        None,
        "The most characters of a tool's result. A longer one loses its middle, and is counted. Unset: no limit.",
        ge=1,
        scope="rollouts",
        affects=Command.EVAL,
    )
    tools_in_main_thread: bool = setting(
        False,
        "Call plain tools and environments one at a time in the main thread, as TRL does. Sampling waits for them.",
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
    )
    tool_timeout: Number = setting(
        600.0,
        "The seconds that a tool may take, and that an agent may spend with no request under way.",
        gt=0,
        le=MAX_COUNT,
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.EVAL,
    )
    max_failed_episodes: Whole | None = setting(
        None,
        "Stop once this many episodes in a row have failed. Unset: twice num_generations, and at least 8.",
        ge=1,
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=Command.EVAL,
    )
    planned_turns: Whole | None = setting(
        None,
        "The turns of an episode, for planning alone. Unset: 4 for an agent, and with tools one as long as may be.",
        ge=1,
        le=MAX_COUNT,
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=_USING_EPISODES,
    )
    planned_tool_tokens: Whole = setting(
        256,
        "The tokens that come back to the model between two turns, for planning alone.",
        ge=0,
        le=MAX_CONTEXT_LENGTH,
        scope="rollouts",
        traits=Trait.MAY_CHANGE_ON_RESUME,
        affects=_USING_EPISODES,
    )
