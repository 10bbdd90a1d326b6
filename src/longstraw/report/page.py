"""Writing the report, by filling in the template `page.html`."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from longstraw.config.settings import LongStrawConfig
from longstraw.data.episode import shortened
from longstraw.errors import UserError, printable
from longstraw.records.output import replacing, writing
from longstraw.report.charts import COLOURS, charts
from longstraw.report.conversation import conversation
from longstraw.report.run import RunHistory

MOST_RUNS = 50
_MOST_SAMPLE_CHARACTERS = 4000
_GENERATOR_TAG = '<meta name="generator" content="longstraw">'

_AnyPath = str | os.PathLike[str]


def write_report(runs: _AnyPath | Sequence[_AnyPath], to: _AnyPath | None = None) -> Path:
    """Write the report of one or more runs, and return its path.

    That is `to` if it is given. Otherwise it is `report.html`: in the run's folder for one run, and in the working
    directory for several.
    """
    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    folders = [Path(run).expanduser().absolute() for run in runs]
    if not 1 <= len(folders) <= MOST_RUNS:
        raise UserError(f"A report takes from 1 to {MOST_RUNS} runs, not {len(folders)}.")
    histories = [RunHistory.read(folder) for folder in folders]
    default_folder = folders[0] if len(folders) == 1 else "."
    path = Path(to or default_folder).expanduser().absolute()
    with writing(path.parent):
        if path.is_dir():
            path /= "report.html"
        if path.exists() and not _is_replaceable(path):
            raise UserError(f"{path} exists, and is not a report. Name another file with --to.")
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, durable=False) as partial:
        partial.write_text(_render(histories), encoding="utf-8")
    return path


def _is_replaceable(path: Path) -> bool:
    """Return whether a file is empty or an earlier report."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or _GENERATOR_TAG.encode() in start


def _render(runs: Sequence[RunHistory]) -> str:
    environment = Environment(
        loader=PackageLoader("longstraw", "report"), autoescape=True, undefined=StrictUndefined, finalize=_as_text
    )
    environment.filters["shortened"] = lambda value: shortened(str(value), _MOST_SAMPLE_CHARACTERS)
    environment.filters["conversation"] = conversation
    labels = _labels(runs)
    return environment.get_template("page.html").render(
        runs=list(zip(runs, labels, cycle(COLOURS))),
        title=", ".join(labels),
        charts=list(charts(runs)),
        settings=_grouped_settings(runs),
        made=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )


def _labels(runs: Sequence[RunHistory]) -> list[str]:
    """Label each run by its name, or by its folder if another run has the same name."""
    counts = Counter(run.name for run in runs)
    return [run.name if counts[run.name] == 1 else str(run.status.folder) for run in runs]


def _as_text(value: Any) -> Any:
    """Spell out the control characters in every value that the template prints."""
    return value if isinstance(value, Markup) else printable(str(value))


def _grouped_settings(runs: Sequence[RunHistory]) -> dict[str, dict[str, list[str]]]:
    """Sort the settings into groups, the most telling first. Each has one text, or one for each run if they differ."""
    defaults = LongStrawConfig().model_dump(mode="json")
    differing: dict[str, list[str]] = {}
    changed: dict[str, list[str]] = {}
    unchanged: dict[str, list[str]] = {}
    for name in dict.fromkeys(chain.from_iterable(run.settings for run in runs)):
        values = [run.settings.get(name) for run in runs]
        texts = [_setting_text(value) for value in values]
        if len(set(texts)) > 1:
            differing[name] = texts
        elif values[0] == defaults.get(name):
            unchanged[name] = texts[:1]
        else:
            changed[name] = texts[:1]
    groups = {"That differ between the runs": differing, "Set or derived": changed, "Defaults": unchanged}
    return {title: group for title, group in groups.items() if group}


def _setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
