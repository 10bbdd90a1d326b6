"""`evaluate_run`: checkpoints scored on data sets, each beside the model that training began from."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from longstraw.config.runs import read_json
from longstraw.config.settings import LongStrawConfig
from longstraw.config.units import table
from longstraw.errors import UserError
from longstraw.evaluate.score import RowScores, score_examples, summarize
from longstraw.evaluate.target import SAMPLING, Candidate, Target
from longstraw.models.source import find_source
from longstraw.records.output import append_lines, new_folder, replace_json, writing
from longstraw.records.spreadsheet import write_csv
from longstraw.rewards.conventions import RewardFunction
from longstraw.runtime.answering import Answerer
from longstraw.runtime.data import Data, read_data, tokenize_data, try_on_made_up_responses
from longstraw.runtime.terminal import Terminal
from longstraw.state.gauges import release

Result = dict[str, Any]

_SUMMARY, _SUMMARY_START = "metrics_summary.csv", b"checkpoint,step,data,examples,reward,"


class _LoadFailure(UserError):
    """The fault is one checkpoint's, so the others can go on."""


@dataclass(frozen=True)
class Evaluation:
    """`docs/evaluation.md` describes a result."""

    results: list[Result]  # for each checkpoint and data set
    base: list[Result]
    output_dir: Path

    def as_dict(self) -> dict[str, Any]:
        return {"results": self.results, "base": self.base, "output_dir": str(self.output_dir)}

    def __str__(self) -> str:
        scored = [result for result in (*self.base, *self.results) if not result.get("error")]
        sizes = list(dict.fromkeys(k for result in scored for k in result.get("pass_at", ())))
        sizes = sizes if len(sizes) > 1 else []
        rows = [
            [
                "Checkpoint",
                "Data",
                "Rows",
                "Reward (95% interval)",
                "Against the base",
                *(f"pass@{k}" for k in sizes),
                "Cut off",
            ]
        ]
        lengths = [["Checkpoint", "Data", "Prompt tokens", "Rows", "Reward (95% interval)"]]
        for one in scored:
            rates = (f"{one['pass_at'][k]:.3f}" if k in one.get("pass_at", ()) else "" for k in sizes)
            names = [one["checkpoint"], one["data"]]
            rows.append(
                [
                    *names,
                    f"{one['examples']:,}",
                    _interval(one, "reward"),
                    _interval(one, "difference", "+"),
                    *rates,
                    f"{one.get('truncated', 0):.0%}",
                ]
            )
            for part in one["by_length"] if len(one.get("by_length", ())) > 1 else ():
                lengths.append(
                    [*names, f"up to {part['up_to_tokens']:,}", f"{part['examples']:,}", _interval(part, "reward")]
                )
        failures = [
            f"{one['checkpoint']} failed: {one['error']}" for one in (*self.base, *self.results) if one.get("error")
        ]
        parts = (
            table(rows),
            table(lengths) if len(lengths) > 1 else [],
            failures,
            [f"Generations are in {self.output_dir}"],
        )
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


def evaluate_run(
    run_or_model: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    *,
    base: bool = True,
    reward_funcs: Sequence[str | RewardFunction] = (),
    **settings: Any,
) -> Evaluation:
    """`checkpoint` is best, last, all or a step. A run's own settings hold, but for those that are given."""
    unset = {"reward": None} if reward_funcs and "reward" not in settings else {}
    target = Target.find(run_or_model, None if checkpoint is None else str(checkpoint), {**settings, **unset})
    config, terminal = target.config, Terminal()
    if not config.eval_data and not (config.eval_fraction and config.train_data):
        raise UserError("eval_data is not set. Give the data to score with --eval_data.")
    usual = {**LongStrawConfig().model_dump(), **target.trained_with}
    if config.eval_responses == 1 and (unused := sorted(key for key in SAMPLING if getattr(config, key) != usual[key])):
        terminal.warn(f"{unused[0]} is not used, as one response to a row is greedy. To sample, raise eval_responses.")
    seed, start = target.split_seed(), target.base() if base else None
    if (
        start
        and target.trained_with
        and target.folder
        and read_json(target.folder / "run.json").get("model_was_loaded")
    ):
        terminal.warn(
            f"The run began from a model in memory, which may differ from the base, {start.config.model_name}."
        )
    scored = config if config.eval_fraction else config.updated({"train_data": None})
    data = read_data(scored, reward_funcs, terminal, inherited=target.trained_with.keys() - settings.keys())
    top, is_all = _top_folder(target), len(target.candidates) > 1 or str(checkpoint).lower() == "all"
    with closing(data.scorer):
        scoring = _Scoring(data, seed, terminal, top / "evals")
        before, base_results = scoring.results_of(start, {}, is_base=True) if start else ({}, [])
        results = []
        for candidate in target.candidates:
            results += scoring.results_of(candidate, before, must_load=len(target.candidates) == 1)[1]
            # After each, so that an interrupted evaluation keeps what it has.
            found = Evaluation(results, base_results, scoring.folder)
            replace_json(scoring.folder / "results.json", found.as_dict())
            if is_all:
                _write_summary(results, top, scoring.folder)
    if all(result.get("error") for result in results):
        raise UserError(
            f"No checkpoint could be loaded. The first is {results[0]['checkpoint']}: {results[0]['error']}"
        )
    if base_results and base_results[0].get("error"):
        terminal.warn(f"The base model is left out: {base_results[0]['error']}")
    if is_all and not _is_replaceable(top / _SUMMARY):
        terminal.warn(f"{top / _SUMMARY} is not from longstraw, and is kept. This one is {scoring.folder / _SUMMARY}.")
    return found


class _Scoring:
    def __init__(self, data: Data, seed: int, terminal: Terminal, parent: Path) -> None:
        """`seed` chooses the rows."""
        self._data, self._seed, self._terminal, self._parent, self._is_first = data, seed, terminal, parent, True

    @cached_property
    def folder(self) -> Path:
        with writing(self._parent):
            return new_folder(self._parent)

    def results_of(
        self, candidate: Candidate, base: Mapping[str, RowScores], must_load: bool = False, is_base: bool = False
    ) -> tuple[dict[str, RowScores], list[Result]]:
        names = {"checkpoint": candidate.name, "step": candidate.step}
        self._terminal.say(f"scoring {candidate.name}")
        try:
            scores = self._score(candidate, is_base)
        except _LoadFailure as error:
            if must_load:
                raise
            if not is_base:  # its fault may prove to be the data's, and then one message is enough
                self._terminal.warn(f"{candidate.name} is left out: {error}")
            return {}, [{**names, "data": None, "examples": 0, "reward": None, "error": str(error)}]
        threshold = candidate.config.pass_threshold
        return scores, [
            {**names, "data": name, **summarize(rows, threshold, base.get(name))} for name, rows in scores.items()
        ]

    def _score(self, candidate: Candidate, is_base: bool) -> dict[str, RowScores]:
        """Each checkpoint has its own tokenizer and its own length, so the rows are measured for each."""
        data, terminal = self._data, self._terminal
        release(terminal.device)  # the last one's weights
        try:
            source = find_source(candidate.config, None)
            config = source.settled(candidate.config)
            tokenizer = source.load_tokenizer(config)
        except UserError as error:
            raise _LoadFailure(str(error)) from error
        try:
            source.prompt_limit(config)
            vocabulary = source.config.get_text_config().vocab_size
            sets = tokenize_data(data, tokenizer, config.updated({"seed": self._seed}), vocabulary, terminal).evals
            for examples in sets.values():
                examples.require_room()
        except UserError as error:
            if self._is_first and not is_base:  # no model has taken this data, so the fault is likely the data's
                raise
            raise _LoadFailure(str(error)) from error
        if self._is_first:
            self._is_first = False
            try_on_made_up_responses(data, tokenizer, terminal)
        try:
            answerer = Answerer.load(config, source, tokenizer, max(each.longest for each in sets.values()), terminal)
            answerer.require_finite()
        except UserError as error:
            raise _LoadFailure(str(error)) from error

        def recorder(name: str) -> Any:
            shared, path = {"checkpoint": candidate.name, "data": name}, self.folder / "generations.jsonl"
            return lambda lines: append_lines(path, ({**shared, **line} for line in lines))

        return {name: score_examples(answerer, each, data.scorer, recorder(name)) for name, each in sets.items()}


def _top_folder(target: Target) -> Path:
    if target.config.output_dir:
        return Path(target.config.output_dir).expanduser().absolute()
    return target.folder if target.folder and os.access(target.folder, os.W_OK) else Path("runs").absolute()


def _write_summary(results: list[Result], top: Path, own_folder: Path) -> None:
    """The copy in the evaluation's own folder outlasts the next one."""
    has_scores = not all(result.get("error") for result in results)
    with writing(top):
        write_csv(own_folder / _SUMMARY, list(map(_flat, results)))
        if _is_replaceable(top / _SUMMARY) and (has_scores or not (top / _SUMMARY).exists()):
            shutil.copyfile(own_folder / _SUMMARY, top / _SUMMARY)


def _is_replaceable(summary: Path) -> bool:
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


def _interval(result: Result, name: str, sign: str = "") -> str:
    mean, low, high = (result.get(f"{name}{end}") for end in ("", "_low", "_high"))
    if mean is None:
        return ""
    return f"{mean:{sign}z.3f}" + ("" if low is None else f" ({low:{sign}z.3f} to {high:{sign}z.3f})")
