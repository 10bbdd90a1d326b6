"""`evaluate_run`: scoring checkpoints on data sets, each beside the model that training began from."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from longstraw.agents.loading import split_harness
from longstraw.config.runs import read_json
from longstraw.config.settings import LongStrawConfig
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.data.rows import Rows
from longstraw.data.supervised.records import UnsuitedRows
from longstraw.errors import UserError
from longstraw.evaluate.evaluator import Evaluator, Generation
from longstraw.evaluate.frozen import load_frozen, require_finite
from longstraw.evaluate.results import SUMMARY, Evaluation, Result, is_replaceable, write_summary
from longstraw.evaluate.summary import RowScores, rows_with_pass_rate
from longstraw.evaluate.target import SAMPLING, Candidate, Target
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.inputs import EvalData, UserInputs
from longstraw.objectives.model_specs.base import find_model_spec
from longstraw.objectives.registry import ANSWERING_OBJECTIVE
from longstraw.records.output import append_lines, new_folder, replace_json, writing
from longstraw.rewards.conventions import RewardFunction
from longstraw.state.gauges import release


class _CheckpointError(UserError):
    """One checkpoint cannot be scored, and the others can go on."""


def evaluate_run(
    run_or_model: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    *,
    base: bool = True,
    reward_funcs: Sequence[str | RewardFunction] = (),
    **settings: Any,
) -> Evaluation:
    """Score a run or a model. `checkpoint` is best, last, all or a step.

    A run's own settings hold, but for those that are given. A run of a supervised objective is scored by its loss,
    unless a reward is given or the objective is set to grpo.
    """
    settings, harness = split_harness(settings)
    overrides = dict(settings)
    if reward_funcs or any(settings.get(name) for name in ("reward", "pass_rate_range", *settings_with(Trait.HARNESS))):
        overrides.setdefault("objective", ANSWERING_OBJECTIVE)
    if settings.get("pass_rate_range"):  # the limit that a run scored its held-out rows with would lose rows
        overrides.setdefault("max_eval_samples", None)
    if reward_funcs:
        overrides.setdefault("reward", None)
    target = Target.find(run_or_model, checkpoint, overrides)
    if target.config.objective_spec.scores_against_reference:
        target = target.with_reference()
    config = target.config
    terminal = Terminal()
    if not config.eval_data and not (config.eval_fraction and config.train_data):
        raise UserError("eval_data is not set. Give the data to score with --eval_data.")
    if config.pass_rate_range and "rollouts" not in config.objective_spec.scopes:
        raise UserError(f"pass_rate_range needs responses to score. Set objective to {ANSWERING_OBJECTIVE}.")
    seed = target.split_seed()
    base_model = target.base() if base else None
    _warn_of_settings(target, base_model, terminal)

    inherited = target.trained_with.keys() - settings.keys()
    given = UserInputs(reward_funcs, harness=harness)
    data = config.objective_spec.inputs_class.eval_data(config, given, seed, inherited, terminal)
    writes_summary = len(target.candidates) > 1 or str(checkpoint).lower() == "all"
    try:
        with closing(data):
            return _compare(target, base_model, data, terminal, writes_summary)
    except UnsuitedRows as error:
        if not config.objective_spec.model.uses_engine:
            raise
        hint = f"To score answers by a reward instead, set objective to {ANSWERING_OBJECTIVE}."
        raise UnsuitedRows(f"{error} {hint}") from None


def _warn_of_settings(target: Target, base_model: Candidate | None, terminal: Terminal) -> None:
    config = target.config
    defaults = {**LongStrawConfig().model_dump(), **target.trained_with}
    changed = sorted(name for name in SAMPLING if getattr(config, name) != defaults[name])
    if changed and config.eval_responses == 1 and "teacher" not in config.objective_spec.scopes:
        terminal.warn(f"{changed[0]} is not used, as one response to a row is greedy. To sample, raise eval_responses.")
    if config.pass_rate_range and config.eval_responses == 1:
        terminal.warn("With one response to a row, a pass rate is 0 or 1. For others, raise eval_responses.")
    if not (base_model and target.trained_with and target.folder):
        return
    if read_json(target.folder / "run.json").get("model_was_loaded"):
        terminal.warn(
            f"The run began from a model in memory, which may differ from the base, {base_model.config.model_name}."
        )


def _compare(
    target: Target, base_model: Candidate | None, data: EvalData, terminal: Terminal, writes_summary: bool
) -> Evaluation:
    top = _top_folder(target)
    comparison = _Comparison(data, terminal, top / "evals")
    base_results = comparison.score_base(base_model) if base_model else []
    results: list[Result] = []
    for candidate in target.candidates:
        results += comparison.score(candidate, must_load=len(target.candidates) == 1)
        # Written after each checkpoint, so that an interrupted evaluation keeps what it has.
        evaluation = Evaluation(results, base_results, comparison.folder)
        replace_json(comparison.folder / "results.json", evaluation.as_dict())
        if writes_summary:
            write_summary(results, top, comparison.folder)

    if all(result.get("error") for result in results):
        first = results[0]
        raise UserError(f"No checkpoint could be loaded. The first is {first['checkpoint']}: {first['error']}")
    if base_results and base_results[0].get("error"):
        terminal.warn(f"The base model is left out: {base_results[0]['error']}")
    if writes_summary and not is_replaceable(top / SUMMARY):
        own_summary = comparison.folder / SUMMARY
        terminal.warn(f"{top / SUMMARY} is not from longstraw, and is kept. This one is {own_summary}.")
    return evaluation


class _Comparison:
    """Scores models one after another, with one in memory at a time. The base model goes first."""

    def __init__(self, data: EvalData, terminal: Terminal, parent: Path) -> None:
        self._data = data
        self._terminal = terminal
        self._parent = parent
        self._data_has_worked = False
        self._row_files = 0
        self._base_scores: dict[str, Any] = {}  # keyed by the data set's name

    @cached_property
    def folder(self) -> Path:
        with writing(self._parent):
            return new_folder(self._parent)

    def score_base(self, candidate: Candidate) -> list[Result]:
        try:
            return self._score(candidate, is_base=True)
        except _CheckpointError as error:
            # No warning yet: the fault may prove to be the data's, and then one message is enough.
            return [_failure(candidate, error)]

    def score(self, candidate: Candidate, must_load: bool) -> list[Result]:
        try:
            return self._score(candidate, is_base=False)
        except _CheckpointError as error:
            if must_load:
                raise
            self._terminal.warn(f"{candidate.name} is left out: {error}")
            return [_failure(candidate, error)]

    def _score(self, candidate: Candidate, is_base: bool) -> list[Result]:
        self._terminal.say(f"scoring {candidate.name}")
        evaluator, sets = self._load(candidate, is_base)
        generations = self.folder / "generations.jsonl"  # a folder that cannot be made fails before any scoring
        results = []
        for name, examples in sets.items():
            scores = evaluator.score(
                examples, partial(_record, generations, {"checkpoint": candidate.name, "data": name})
            )
            summary = evaluator.summarize(scores, self._base_scores.get(name))
            if candidate.config.pass_rate_range and not is_base:
                summary |= self._write_rows(candidate, examples.rows, scores)
            results.append({**_empty_result(candidate, name), **summary})
            if is_base:
                self._base_scores[name] = scores
        return results

    def _write_rows(self, candidate: Candidate, rows: Rows, scores: RowScores) -> Result:
        """Write the rows whose pass rate is in `pass_rate_range`, and return the result's fields about them."""
        config = candidate.config
        chosen = rows_with_pass_rate(scores, config.pass_threshold, *config.pass_rate_range or ())
        if any(rows[index].decimal_mark == "," for index in chosen):
            self._terminal.warn(f"{rows.location} has decimal commas. In JSON Lines, an answer such as 1,250 is 1250.")
        self._row_files += 1
        path = self.folder / ("rows.jsonl" if self._row_files == 1 else f"rows-{self._row_files}.jsonl")
        append_lines(path, rows.records(chosen))
        return {"rows_file": str(path), "rows_written": len(chosen)}

    def _load(self, candidate: Candidate, is_base: bool) -> tuple[Evaluator, Mapping[str, Any]]:
        release(self._terminal.device)  # the last model's weights
        with _blaming_checkpoint():
            model_spec = find_model_spec(candidate.config, None)
            config = model_spec.source.settled(candidate.config)
            tokenizer = model_spec.source.load_tokenizer(config)
        # Until some model has taken this data, a fault is likely the data's.
        with _blaming_checkpoint(is_base or self._data_has_worked):
            sets = self._data.examples(config, model_spec.source, tokenizer)
        self._data_has_worked = True
        with _blaming_checkpoint():
            workload = self._data.workload(config, sets)
            context, guard = load_frozen(config, model_spec, tokenizer, workload, self._terminal)
            require_finite(context.model)
        self._data.prepare(tokenizer)
        return config.objective_spec.evaluator_class(context, guard, scorer=self._data.scorer), sets


def _record(path: Path, names: Mapping[str, str], lines: list[Generation]) -> None:
    append_lines(path, [{**names, **line} for line in lines])


def _empty_result(candidate: Candidate, data: str | None) -> Result:
    """Return the fields that every result starts with."""
    return {"checkpoint": candidate.name, "step": candidate.step, "data": data, "examples": 0, "reward": None}


def _failure(candidate: Candidate, error: Exception) -> Result:
    return {**_empty_result(candidate, None), "error": str(error)}


@contextmanager
def _blaming_checkpoint(blames: bool = True) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not blames:
            raise
        raise _CheckpointError(str(error)) from error


def _top_folder(target: Target) -> Path:
    """Return the folder in which the evaluation makes its own."""
    if target.config.output_dir:
        return Path(target.config.output_dir).expanduser().absolute()
    if target.folder and os.access(target.folder, os.W_OK):
        return target.folder
    return Path("runs").absolute()
