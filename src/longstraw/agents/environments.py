"""Environments, as TRL has them: objects that are reset for each episode, and whose public methods are tools."""

import inspect
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from longstraw.agents.calling import Caller, arguments_for
from longstraw.agents.tools import Tool
from longstraw.data.row import Row
from longstraw.data.tables.table import BadRow
from longstraw.errors import UserError, brief
from longstraw.rewards.scoring import as_score
from longstraw.rewards.user_code import describe_exception

_COLUMN = "environment"  # which of several factories a row is for


@dataclass(eq=False)
class Environment:
    """One of a user's environments, and the thread in which it was made and is used."""

    name: str | None
    instance: Any
    caller: Caller

    @cached_property
    def tools(self) -> list[Tool]:
        names = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction)]
        names = [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]
        return [getattr(self.instance, name) for name in names]

    @property
    def reward_name(self) -> str | None:
        return type(self.instance).__name__ if hasattr(self.instance, "get_reward") else None

    def reset(self, columns: Mapping[str, Any]) -> str | None:
        """Begin an episode, and return what is to be added to its prompt."""
        if self.name is not None:
            columns = {name: value for name, value in columns.items() if name != _COLUMN}
        observation = self.caller(partial(self.instance.reset, **arguments_for(self.instance.reset, columns)))
        if not isinstance(observation, str | None):
            raise TypeError(f"reset must return a string or None, not {brief(observation)}")
        return observation

    def own_rewards(self) -> dict[str, float | None]:
        if self.reward_name is None:
            return {}
        return {self.reward_name: as_score(self.caller(self.instance.get_reward), "get_reward")}

    def numbers(self) -> dict[str, Any]:
        """Return the attributes that are numbers. Text is left out of the record, as it could be a secret."""
        attributes = getattr(self.instance, "__dict__", {})
        plain = {name: value for name, value in attributes.items() if type(value) in (bool, int, float, type(None))}
        return {name: value for name, value in plain.items() if not isinstance(value, float) or math.isfinite(value)}


class EnvironmentPool:
    """Makes environments as they are needed, and keeps each for later episodes. Any thread may use it."""

    def __init__(self, factory: Any, new_caller: Callable[[], Caller]) -> None:
        self._factories: dict[str | None, Any] = dict(factory) if isinstance(factory, Mapping) else {None: factory}
        self._new_caller = new_caller
        self._idle: dict[str | None, list[Environment]] = defaultdict(list)
        self._lock = threading.Lock()
        if not self._factories or not all(map(callable, self._factories.values())):
            raise UserError("environment_factory must be a class or a function, or a dict of them by name.")
        self.examples = {name: self._probe(name) for name in self._factories}  # one of each

    def name_for(self, row: Row) -> str | None:
        if None in self._factories:
            return None
        name = row.columns.get(_COLUMN)
        if not isinstance(name, str) or name not in self._factories:
            raise BadRow(f"its '{_COLUMN}' is {brief(name)}, and must be one of {', '.join(map(str, self._factories))}")
        return name

    def take(self, name: str | None) -> Environment:
        with self._lock:
            if self._idle[name]:
                return self._idle[name].pop()
        caller = self._new_caller()
        try:
            return Environment(name, caller(self._factories[name]), caller)
        except Exception:
            caller.close()
            raise

    def give_back(self, environment: Environment) -> None:
        if environment.caller.has_hung:  # a tool of it may still be running
            environment.caller.close()
            return
        with self._lock:
            self._idle[environment.name].append(environment)

    def close(self) -> None:
        with self._lock:
            for environments in self._idle.values():
                while environments:
                    environments.pop().caller.close()

    def _probe(self, name: str | None) -> Environment:
        try:
            environment = self.take(name)
        except Exception as error:
            raise UserError(f"environment_factory failed: {describe_exception(error)}") from error
        self.give_back(environment)
        if not callable(getattr(environment.instance, "reset", None)):
            raise UserError(f"The environment {type(environment.instance).__name__} needs a method reset(**row).")
        return environment


class RestoredEnvironment:
    """Stands for the environment of an episode that ended before the run was resumed.

    It has the recorded numbers. For anything else, the episode's calls are repeated on a new environment.
    """

    def __init__(self, numbers: Mapping[str, Any], rebuild: Callable[[], Any]) -> None:
        vars(self).update(numbers)
        self.__rebuild = rebuild

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__rebuild(), name)
