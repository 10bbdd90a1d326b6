"""Filling in the report's page."""

import json
import os
from collections.abc import Sequence
from datetime import datetime
from itertools import cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError, printable
from longstraw.records.output import replacing, writing
from longstraw.report.charts import COLOURS, charts
from longstraw.report.run import Run

MOST_RUNS = 50
_LONGEST_SAMPLE = 4000  # characters
_MARK = '<meta name="generator" content="longstraw">'

Location = str | os.PathLike[str]


def write_report(runs: Location | Sequence[Location], to: Location | None = None) -> Path:
    """Returns the page's path: `to`, or else `report.html` in the one run's folder or in the working directory."""
    folders = [Path(run).expanduser().absolute() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not 1 <= len(folders) <= MOST_RUNS:
        raise UserError(f"A report takes from 1 to {MOST_RUNS} runs, not {len(folders)}.")
    found = [Run.read(folder) for folder in folders]
    path = Path(to or (folders[0] if len(folders) == 1 else ".")).expanduser().absolute()
    with writing(path.parent):
        path = path / "report.html" if path.is_dir() else path
        if path.exists() and not _is_replaceable(path):
            raise UserError(f"{path} exists, and is not a report. Name another file with --to.")
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, durable=False) as partial:
        partial.write_text(_page(found), encoding="utf-8")
    return path


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or _MARK.encode() in start


def _page(runs: Sequence[Run]) -> str:
    environment = Environment(
        loader=PackageLoader("longstraw", "report"), autoescape=True, undefined=StrictUndefined, finalize=_as_text
    )
    environment.filters["shortened"] = _shortened
    names = [run.name for run in runs]
    labels = [name if names.count(name) == 1 else str(run.status.folder) for name, run in zip(names, runs, strict=True)]
    return environment.get_template("page.html").render(
        runs=list(zip(runs, labels, cycle(COLOURS))),
        title=", ".join(labels),
        charts=list(charts(runs)),
        settings=_settings(runs),
        made=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )


def _as_text(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(str(value))


def _shortened(value: Any) -> str:
    text, half = str(value), _LONGEST_SAMPLE // 2
    left_out = len(text) - _LONGEST_SAMPLE
    return text if left_out <= 0 else f"{text[:half]}\n[... {left_out:,} characters ...]\n{text[-half:]}"


def _settings(runs: Sequence[Run]) -> dict[str, dict[str, list[str]]]:
    """In groups, by how much they tell."""
    defaults = LongStrawConfig().model_dump(mode="json")
    groups: dict[str, dict[str, list[str]]] = {"That differ between the runs": {}, "Set or derived": {}, "Defaults": {}}
    differing, chosen, usual = groups.values()
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name) for run in runs]
        texts = [
            each if isinstance(each, str) else json.dumps(each, ensure_ascii=False, default=str) for each in values
        ]
        if len(set(texts)) > 1:
            differing[name] = texts
        else:
            (usual if values[0] == defaults.get(name) else chosen)[name] = texts[:1]
    return {title: group for title, group in groups.items() if group}
