"""The findings of `check_run`, as JSON and as text."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from longstraw.config.units import size, table
from longstraw.monitor.terminal import number
from longstraw.objectives.registry import OBJECTIVES
from longstraw.plan.report import Plan

_BAR_WIDTH = 30
_COUNTS = {
    "duplicates": "repeat a prompt",
    "overlong": "are too long",
    "bad_rows": "bad rows are skipped",
    "with_responses": "bring responses",
}
_SHOWN_WHEN_ZERO = ("duplicates", "overlong")


@dataclass(frozen=True)
class Check:
    """What `check_run` found. `docs/guides/check.md` describes the fields."""

    examples: int
    layout: str
    reward: str
    machine: dict[str, Any]
    data: dict[str, dict[str, Any]]
    prompt: str
    trials: dict[str, dict[str, dict[str, float | None]]]
    plan: Plan | None
    warnings: list[str]
    problems: list[str]
    objective: str
    response: dict[str, Any] | None = None
    episodes: str | None = None
    servers: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        samples_responses = OBJECTIVES[self.objective].samples_responses
        paragraphs = [self._machine_lines()]
        for name, description in self.data.items():
            paragraphs.append(list(_data_lines(name, description)))
        paragraphs.append([f"The first {'prompt' if samples_responses else 'row'}:", *_quoted(self.prompt)])
        if self.response:
            paragraphs.append(_response_lines(self.response))
        if self.episodes:
            paragraphs.append([f"Episodes: {self.episodes}"])
        if samples_responses:
            paragraphs.append([f"Reward: {self.reward}", *self._trial_lines()])
        if self.servers:
            paragraphs.append([f"Server: {line}" for line in self.servers])
        paragraphs.append([self._plan_text()])
        problems = [f"Problem: {problem}" for problem in self.problems]
        paragraphs.append(problems or [f"No problems, and {len(self.warnings)} warnings."])
        return "\n\n".join("\n".join(lines) for lines in paragraphs)

    def _machine_lines(self) -> list[str]:
        machine = self.machine
        return [
            f"Machine: {', '.join(machine['devices'])}; computes in {machine['dtype']} on {machine['device']}",
            f"Free: {size(machine['free_bytes'])} of memory, {size(machine['disk_bytes'])} in {machine['folder']}",
        ]

    def _trial_lines(self) -> list[str]:
        rows = []
        for location, by_reward in self.trials.items():
            for reward, scores in by_reward.items():
                rows.append([f"  {reward} on {location}", *(number(score, ".2f") for score in scores.values())])
        if not rows:
            return ["  It was not tried."]
        return table([["  Its score for a response that is", "right", "wrong", "empty"], *rows])

    def _plan_text(self) -> str:
        if self.plan:
            return str(self.plan)
        if OBJECTIVES[self.objective].model.uses_engine:
            return "Give model_name to have the prompts measured and the run planned."
        return "This objective's memory is measured as the run starts."


def _quoted(text: str) -> list[str]:
    return [f"  | {line}" for line in text.splitlines()]


def _response_lines(response: dict[str, Any]) -> list[str]:
    lines = [
        "A made-up response, with the tokens that would be trained in brackets:",
        *_quoted(f"[[{response['text']}]]"),
    ]
    lines.append("It is parsed as:")
    for part in ("reasoning", "content", "tool_calls"):
        lines.append(f"  {part}: {json.dumps(response[part], ensure_ascii=False)}")
    return lines


def _data_lines(name: str, description: dict[str, Any]) -> Iterator[str]:
    yield f"{name}: {description['location']}"
    summary = "  {examples:,} examples in the {layout} layout, on {documents:,} documents".format_map(description)
    for key, words in _COUNTS.items():
        if key in description and (description[key] or key in _SHOWN_WHEN_ZERO):
            summary += f"; {description[key]:,} {words}"
    yield summary

    histogram = description.get("histogram")
    if histogram:
        lines = table([[f"  up to {int(most):,} tokens", f"{count:,}"] for most, count in histogram.items()])
        for line, count in zip(lines, histogram.values(), strict=True):
            yield f"{line}  {'#' * math.ceil(_BAR_WIDTH * count / max(histogram.values()))}"
