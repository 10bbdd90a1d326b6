"""What `check_run` found, as JSON and as text."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from longstraw.config.units import size, table
from longstraw.monitor.terminal import number
from longstraw.plan.report import Plan

_BAR_WIDTH = 30
_WHY_NO_PLAN = {
    True: "Give model_name to have the prompts measured and the run planned.",
    False: "This objective's memory is measured as the run starts.",
}


@dataclass(frozen=True)
class Check:
    """`docs/check.md` describes the fields."""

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

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        machine = self.machine
        parts = [
            [
                f"Machine: {', '.join(machine['devices'])}; computes in {machine['dtype']} on {machine['device']}",
                f"Free: {size(machine['free_bytes'])} of memory, {size(machine['disk_bytes'])} in {machine['folder']}",
            ],
            *(list(_data_lines(name, found)) for name, found in self.data.items()),
            [
                f"The first {'prompt' if self.objective == 'grpo' else 'row'}:",
                *(f"  | {line}" for line in self.prompt.splitlines()),
            ],
            [f"Reward: {self.reward}", *self._trial_lines()] * (self.objective == "grpo"),
            [str(self.plan) if self.plan else _WHY_NO_PLAN[self.objective == "grpo"]],
            [f"Problem: {problem}" for problem in self.problems]
            or [f"No problems, and {len(self.warnings)} warnings."],
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _trial_lines(self) -> list[str]:
        rows = [
            [f"  {reward} on {location}", *(number(score, ".2f") for score in scores.values())]
            for location, found in self.trials.items()
            for reward, scores in found.items()
        ]
        return (
            table([["  Its score for a response that is", "right", "wrong", "empty"], *rows])
            if rows
            else ["  It was not tried."]
        )


def _data_lines(name: str, found: dict[str, Any]) -> Iterator[str]:
    yield f"{name}: {found['location']}"
    counts = {
        "duplicates": "repeat a prompt",
        "overlong": "are too long",
        "bad_rows": "bad rows are skipped",
        "with_responses": "bring responses",
    }
    always = {"duplicates", "overlong"} & found.keys()
    said = "".join(f"; {found[key]:,} {words}" for key, words in counts.items() if found.get(key) or key in always)
    yield f"  {found['examples']:,} examples in the {found['layout']} layout, on {found['documents']:,} documents{said}"
    if histogram := found.get("histogram"):
        lines = table([[f"  up to {int(most):,} tokens", f"{count:,}"] for most, count in histogram.items()])
        for line, count in zip(lines, histogram.values(), strict=True):
            yield f"{line}  {'#' * -(-_BAR_WIDTH * count // max(histogram.values()))}"
