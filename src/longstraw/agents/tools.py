"""Tools, as TRL has them: typed and documented functions, whose faults go back to the model as errors."""

import copy
import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import Any

from longstraw.agents.calling import Caller
from longstraw.data.conversation.messages import Message, Messages
from longstraw.data.episode import Episode, shortened
from longstraw.errors import UserError

Tool = Callable[..., Any]


def schemas_of(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Return the JSON schema of each tool, as transformers gives it to a chat template."""
    get_json_schema = import_module("transformers.utils.chat_template_utils").get_json_schema
    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        name = getattr(tool, "__name__", None)
        if not callable(tool) or name is None:
            raise UserError(f"A tool must be a function, not a {type(tool).__name__}.")
        if name in schemas:
            raise UserError(f"Two tools are called {name}. Rename one.")
        try:
            schemas[name] = get_json_schema(tool)
        except Exception as error:
            raise UserError(
                f"The tool {name} cannot be described to the model: {str(error).rstrip('.!')}. It needs type hints, "
                "and a docstring with a line for each argument under 'Args:'."
            ) from None
    return list(schemas.values())


class Toolbox:
    """Runs an episode's tool calls, and counts them in its `record`."""

    def __init__(
        self, tools: Sequence[Tool], caller: Caller, record: Episode, seconds: float, most_characters: int | None
    ) -> None:
        self._tools = {tool.__name__: tool for tool in tools}
        self._caller = caller
        self._record = record
        self._seconds = seconds
        self._most_characters = most_characters

    def run(self, calls: Sequence[dict[str, Any]]) -> Messages:
        """Return a message for each call. Plain tools run in order, and then the async ones together."""
        results = []
        awaitables = []
        for call in calls:
            self._record.tool_calls += 1
            name = call["function"]["name"]
            result = self._or_error(partial(self._call, name, call["function"]["arguments"]))
            if inspect.isawaitable(result):
                awaitables.append((name, result))
            else:
                results.append(self._message(name, result))

        deadline = time.monotonic() + self._seconds
        futures: list[tuple[str, Future[Any]]] = [(name, self._caller.schedule(each)) for name, each in awaitables]
        for name, future in futures:
            result = self._or_error(partial(self._caller.wait_for, future, max(0, deadline - time.monotonic())))
            results.append(self._message(name, result))
        return results

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        if name not in self._tools:
            raise ValueError(f"Tool {name} not found.")
        return self._caller.wait_for(self._caller.start(partial(self._tools[name], **copy.deepcopy(arguments))))

    def _or_error(self, function: Callable[[], Any]) -> Any:
        try:
            return function()
        except Exception as error:
            self._record.tool_failures += 1
            return {"error": str(error)}

    def _message(self, name: str, result: Any) -> Message:
        text = _as_text(result)
        if self._most_characters and len(text) > self._most_characters:
            self._record.cut_results += 1
            text = shortened(text, self._most_characters)
        return {"role": "tool", "name": name, "content": text}


def _as_text(result: Any) -> str:
    is_parts = isinstance(result, list) and all(isinstance(part, dict) and "text" in part for part in result)
    if is_parts and result and all(part.get("type") == "text" for part in result):
        return "".join(str(part["text"]) for part in result)
    return str(result)
