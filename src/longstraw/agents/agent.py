"""`agent`: any function that runs an episode against that episode's own endpoint."""

import copy
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from longstraw.agents.calling import Caller, arguments_for
from longstraw.agents.endpoint.session import MODEL_NAME, Session
from longstraw.agents.harness import Harness, row_arguments
from longstraw.agents.live import EpisodeEnded, Finished, LiveEpisode
from longstraw.config.settings import LongStrawConfig
from longstraw.data.rows import Rows
from longstraw.errors import UserError
from longstraw.rewards.event_loop import BackgroundLoop
from longstraw.rewards.scoring import as_score
from longstraw.rewards.signatures import parameter_names, required_names
from longstraw.rewards.user_code import describe_exception

if TYPE_CHECKING:
    from longstraw.agents.endpoint.server import Endpoint

_SECONDS_BETWEEN_CHECKS = 0.1


@dataclass(frozen=True)
class AgentEpisode:
    """What an agent gets as its first argument."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    index: int  # its place in its row's group
    seed: int  # for the agent's own random choices, so that a resumed run repeats them


class Agent(Harness):
    def __init__(self, function: Callable[..., Any], name: str, config: LongStrawConfig, loop: BackgroundLoop) -> None:
        if not (find_spec("starlette") and find_spec("uvicorn")):
            raise UserError(
                "An agent's endpoint needs a web server. Install it with `pip install 'longstraw[agents]'`."
            )
        self.subject = f"The agent {name}"
        if not parameter_names(function):
            raise UserError(f"{self.subject} must take the episode as its first argument.")
        self.reward_names = [name]
        self._function = function
        self._name = name
        self._seconds = config.tool_timeout
        self._loop = loop
        self._endpoint: Endpoint | None = None
        self._lock = threading.Lock()
        self._has_warned = False

    def describe(self) -> str:
        return f"run by the agent {self._name}"

    def require_rows(self, rows: Rows) -> None:
        columns = row_arguments(rows[0])
        for name in required_names(partial(self._function, None)):
            if name not in columns:
                raise UserError(
                    f"{self.subject} takes '{name}', which is no column of {rows.location}. Its columns are "
                    f"{', '.join(columns)}."
                )

    def run(self, episode: LiveEpisode) -> Finished:
        endpoint, session, record = self._serving(), Session(episode), episode.record
        with endpoint.opened(session) as key, closing(Caller(self._loop, self._seconds)) as caller:
            handle = AgentEpisode(endpoint.base_url, key, MODEL_NAME, episode.index, episode.seed)
            columns = arguments_for(partial(self._function, None), row_arguments(episode.example.row))
            columns.pop(parameter_names(self._function)[0], None)
            try:
                result = self._wait(
                    caller, caller.start(partial(self._function, handle, **copy.deepcopy(columns))), episode
                )
                if inspect.isawaitable(result):
                    result = self._wait(caller, caller.schedule(result), episode)
            except Exception as error:
                if not (session.was_last_outgrown and record.turns) or caller.has_hung:
                    raise
                result = None
                self._warn_of_outgrowing(episode, error)
            finally:
                session.close()
        record.own_rewards[self._name] = as_score(result, "it")
        trajectory = episode.drawn()
        trajectory.truncated |= session.was_last_outgrown
        return Finished(trajectory)

    def close(self) -> None:
        with self._lock:
            if self._endpoint:
                self._endpoint.close()
            self._endpoint = None

    def _warn_of_outgrowing(self, episode: LiveEpisode, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            episode.context.warn(
                f"{self.subject} outgrew the context on {episode.example.row.source}, and raised "
                f"{describe_exception(error)}. Such an episode has no reward of its own, unless it catches that."
            )

    def _serving(self) -> "Endpoint":
        from longstraw.agents.endpoint.server import Endpoint

        with self._lock:
            self._endpoint = self._endpoint or Endpoint()
            return self._endpoint

    def _wait(self, caller: Caller, future: Future[Any], episode: LiveEpisode) -> Any:
        while not wait([future], _SECONDS_BETWEEN_CHECKS).done:
            if episode.is_closed:
                caller.give_up(future)
                raise EpisodeEnded
            if episode.idle_seconds > self._seconds:
                caller.give_up(future)
                raise TimeoutError(f"it made no request for {self._seconds:g} s, which is tool_timeout")
        return future.result()
