"""An evaluation's results, as a table for the terminal, and as a CSV."""

import shutil
from dataclasses import dataclass
from itertools import chain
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
    """What `evaluate_run` found. `docs/guides/evaluation.md` describes a result."""

    results: list[Result]  # one for each checkpoint and data set
    base: list[Result]
    output_dir: Path

    def as_dict(self) -> dict[str, Any]:
        return {"results": self.results, "base": self.base, "output_dir": str(self.output_dir)}

    def __str__(self) -> str:
        scored = []
        failures = []
        for result in (*self.base, *self.results):
            if result.get("error"):
                failures.append(f"{result['checkpoint']} failed: {result['error']}")
            else:
                scored.append(result)
        if any("loss" in result for result in scored):
            tables = [_losses(scored)]
            last_line = f"Results are in {self.output_dir}"
        else:
            tables = [_rewards(scored), _by_length(scored)]
            last_line = f"Generations are in {self.output_dir}"
        written = [
            f"{result['rows_written']:,} rows of {result['data']} have a pass rate in the range for "
            f"{result['checkpoint']}, and are in {result['rows_file']}"
            for result in scored
            if "rows_file" in result
        ]
        paragraphs = [table(rows) for rows in tables if len(rows) > 1]
        return "\n\n".join("\n".join(lines) for lines in (*paragraphs, failures, written, [last_line]) if lines)


def write_summary(results: list[Result], top: Path, own_folder: Path) -> None:
    """Write the CSV to `top`, and to the evaluation's own folder, where the next evaluation will not replace it."""
    has_scores = not all(result.get("error") for result in results)
    with writing(top):
        write_csv(own_folder / SUMMARY, list(map(_flat, results)))
        if is_replaceable(top / SUMMARY) and (has_scores or not (top / SUMMARY).exists()):
            shutil.copyfile(own_folder / SUMMARY, top / SUMMARY)


def is_replaceable(summary: Path) -> bool:
    """Return whether the file is missing or is one of ours. Another trainer may have written one of that name."""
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
    sizes = list(dict.fromkeys(chain.from_iterable(result.get("pass_at", ()) for result in scored)))
    if len(sizes) == 1:  # there is one response to a row
        sizes = []
    rows = [[*_NAMES, "Rows", "Reward (95% interval)", "Against the base", *(f"pass@{k}" for k in sizes), "Cut off"]]
    for result in scored:
        rates = (f"{result['pass_at'][k]:.3f}" if k in result.get("pass_at", ()) else "" for k in sizes)
        scores = _interval(result, "reward"), _interval(result, "difference", "+")
        rows.append([*_names(result), f"{result['examples']:,}", *scores, *rates, f"{result.get('truncated', 0):.0%}"])
    return rows


def _by_length(scored: list[Result]) -> list[list[str]]:
    rows = [[*_NAMES, "Prompt tokens", "Rows", "Reward (95% interval)"]]
    for result in scored:
        if len(result.get("by_length", ())) < 2:
            continue
        for part in result["by_length"]:
            cells = f"up to {part['up_to_tokens']:,}", f"{part['examples']:,}", _interval(part, "reward")
            rows.append([*_names(result), *cells])
    return rows


def _losses(scored: list[Result]) -> list[list[str]]:
    rows = [[*_NAMES, "Rows", "Loss", "Against the base", "Perplexity"]]
    for result in scored:
        cells = _interval(result, "loss"), _interval(result, "difference", "+"), _interval(result, "perplexity")
        rows.append([*_names(result), f"{result['examples']:,}", *cells])
    return rows


def _names(result: Result) -> list[str]:
    return [result["checkpoint"], result["data"]]


def _interval(result: Result, name: str, sign: str = "") -> str:
    if result.get(name) is None:
        return ""
    spec = f"{sign}z.3f"
    text = f"{result[name]:{spec}}"
    if result.get(f"{name}_low") is not None:
        text += f" ({result[f'{name}_low']:{spec}} to {result[f'{name}_high']:{spec}})"
    return text
