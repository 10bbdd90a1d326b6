"""An evaluation's results: as a table for the terminal, and as a CSV."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longstraw.config.units import table
from longstraw.records.output import writing
from longstraw.records.spreadsheet import write_csv

Result = dict[str, Any]

SUMMARY = "metrics_summary.csv"
_NAMES = ("Checkpoint", "Data")
_SUMMARY_START = b"checkpoint,step,data,examples,reward,"


@dataclass(frozen=True)
class Evaluation:
    """`docs/evaluation.md` describes a result."""

    results: list[Result]  # for each checkpoint and data set
    base: list[Result]
    output_dir: Path

    def as_dict(self) -> dict[str, Any]:
        return {"results": self.results, "base": self.base, "output_dir": str(self.output_dir)}

    def __str__(self) -> str:
        every = (*self.base, *self.results)
        scored = [one for one in every if not one.get("error")]
        by_loss = any("loss" in one for one in scored)
        failures = [f"{one['checkpoint']} failed: {one['error']}" for one in every if one.get("error")]
        tables = [_losses(scored)] if by_loss else [_rewards(scored), _by_length(scored)]
        place = [f"{'Results' if by_loss else 'Generations'} are in {self.output_dir}"]
        parts = (*(table(rows) for rows in tables if len(rows) > 1), failures, place)
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


def write_summary(results: list[Result], top: Path, own_folder: Path) -> None:
    """The copy in the evaluation's own folder outlasts the next one."""
    has_scores = not all(result.get("error") for result in results)
    with writing(top):
        write_csv(own_folder / SUMMARY, list(map(_flat, results)))
        if is_replaceable(top / SUMMARY) and (has_scores or not (top / SUMMARY).exists()):
            shutil.copyfile(own_folder / SUMMARY, top / SUMMARY)


def is_replaceable(summary: Path) -> bool:
    """Another trainer may have written a file of that name."""
    try:
        with summary.open("rb") as file:
            return file.read(len(_SUMMARY_START)) == _SUMMARY_START
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _flat(result: Result) -> Result:
    rates = {f"pass@{k}": rate for k, rate in result.get("pass_at", {}).items()}
    plain = {name: value for name, value in result.items() if name not in ("pass_at", "by_length", "error")}
    return {**plain, **rates, "error": result.get("error")}


def _rewards(scored: list[Result]) -> list[list[str]]:
    sizes = list(dict.fromkeys(k for result in scored for k in result.get("pass_at", ())))
    sizes = sizes if len(sizes) > 1 else []
    rows = [[*_NAMES, "Rows", "Reward (95% interval)", "Against the base", *(f"pass@{k}" for k in sizes), "Cut off"]]
    for one in scored:
        rates = (f"{one['pass_at'][k]:.3f}" if k in one.get("pass_at", ()) else "" for k in sizes)
        scores = _interval(one, "reward"), _interval(one, "difference", "+")
        rows.append([*_names(one), f"{one['examples']:,}", *scores, *rates, f"{one.get('truncated', 0):.0%}"])
    return rows


def _by_length(scored: list[Result]) -> list[list[str]]:
    rows = [[*_NAMES, "Prompt tokens", "Rows", "Reward (95% interval)"]]
    for one in scored:
        for part in one["by_length"] if len(one.get("by_length", ())) > 1 else ():
            cells = f"up to {part['up_to_tokens']:,}", f"{part['examples']:,}", _interval(part, "reward")
            rows.append([*_names(one), *cells])
    return rows


def _losses(scored: list[Result]) -> list[list[str]]:
    rows = [[*_NAMES, "Rows", "Loss", "Against the base", "Perplexity"]]
    for one in scored:
        cells = _interval(one, "loss"), _interval(one, "difference", "+"), _interval(one, "perplexity")
        rows.append([*_names(one), f"{one['examples']:,}", *cells])
    return rows


def _names(result: Result) -> list[str]:
    return [result["checkpoint"], result["data"]]


def _interval(result: Result, name: str, sign: str = "") -> str:
    mean, low, high = (result.get(f"{name}{end}") for end in ("", "_low", "_high"))
    if mean is None:
        return ""
    return f"{mean:{sign}z.3f}" + ("" if low is None else f" ({low:{sign}z.3f} to {high:{sign}z.3f})")
