"""Running `longstraw train` and `longstraw plan` as a user would, on English text of a given length."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.harness.models import TRAINED_MODELS
from benchmarks.harness.process import measure, run_to_the_end

GIB = 2**30
PHASES = ("read", "sample", "replay", "sweep")

_MOST_CHARACTERS_PER_TOKEN = 4.5
_scratch = tempfile.TemporaryDirectory(prefix="longstraw-benchmark-")


def place_in_group(completions: list[Any]) -> list[int]:
    """Differs within each group, so that no backward pass is skipped."""
    return list(range(len(completions)))


def english(tokens: int) -> str:
    """At least so many tokens."""
    text, length = "\n".join(topics.values()), int(tokens * _MOST_CHARACTERS_PER_TOKEN) + 1000
    return (text * (length // len(text) + 1))[:length]


@cache
def model_name(name: str) -> str:
    if name in TRAINED_MODELS:
        return TRAINED_MODELS[name]
    folder = tempfile.mkdtemp(dir=_scratch.name)
    run_to_the_end("benchmarks.harness.models", name, folder)
    return folder


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, Any]]  # the lines of metrics.jsonl
    peak_bytes: int  # measured from outside
    folder: Path

    @property
    def seconds(self) -> float:
        return self.steps[-1]["time/step"]


@dataclass(frozen=True)
class Case:
    """A step on one prompt of exactly `tokens`, with responses of exactly `response_tokens`."""

    model: str
    tokens: int
    response_tokens: int = 32
    settings: dict[str, Any] = field(default_factory=dict)
    source: Path | None = None  # the `src` folder of another checkout, to run in place of this one

    def plan(self) -> dict[str, Any]:
        return measure("longstraw", "plan", "--json", *as_flags(self.all_settings()), first_key="model_name")

    def train(self, shorter: Sequence[int] = ()) -> Run:
        """`shorter` adds rows of so many characters, which follow the long one."""
        text, prompts = english(self.tokens), self.settings.get("prompts_per_step", 1)
        texts = [text, *(f"{number}. {text}" for number in range(1, prompts)), *(text[:length] for length in shorter)]
        run = train_on([{"prompt": text} for text in texts], self.all_settings(), source=self.source)
        steps = run.steps
        assert steps[0]["prompt_tokens"] == prompts * self.tokens
        for step in steps:
            assert step["grad_norm"] > 0
            assert (step["time/sweep"] > 0) == (self.settings.get("gradient") != "detached")
        return run

    def all_settings(self) -> dict[str, Any]:
        return {
            "model_name": model_name(self.model),
            "reward": f"{__file__}:place_in_group",
            "max_context_length": self.tokens + self.response_tokens,
            "overlong": "truncate_middle",
            "min_completion_length": self.response_tokens,
            "max_completion_length": self.response_tokens,
            "device": "cpu",
            "shuffle_dataset": False,
            **self.settings,
        }


def train_on(
    rows: Sequence[dict[str, Any]], settings: dict[str, Any], *arguments: str, source: Path | None = None
) -> Run:
    """Its folder lasts as long as this process."""
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = {"train_data": folder / "rows.jsonl", "output_dir": folder / "run"}
    _, peak_bytes = run_to_the_end("longstraw", "train", *arguments, *as_flags(paths | settings), source=source)
    return Run(read_lines(folder / "run/metrics.jsonl"), peak_bytes, folder / "run")


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name}={json.dumps(own) if isinstance(own, dict | list) else own}" for name, own in settings.items()]


def gib(count: float) -> str:
    return f"{count / GIB:.2f} GiB"


def print_row(*cells: object, header: bool = False) -> None:
    print("|", " | ".join(map(str, cells)), "|" + (f"\n{'|---' * len(cells)}|" if header else ""), flush=True)


def require(targets: dict[str, bool]) -> None:
    if missed := [target for target, is_met in targets.items() if not is_met]:
        raise SystemExit(f"Missed: {'; '.join(missed)}.")
    print("\nEvery target is met.")


def require_parts(parts: Sequence[Callable[..., dict[str, bool]]], only: str | None, *arguments: Any) -> None:
    """Each part prints its table and returns its targets."""
    targets = {}
    for part in parts:
        if only in (None, part.__name__):
            targets |= part(*arguments)
            print()
    require(targets)
