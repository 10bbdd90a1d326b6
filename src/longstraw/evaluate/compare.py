"""`evaluate_run`: checkpoints scored on data sets, each beside the model that training began from."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from longstraw.config.runs import read_json
from longstraw.config.settings import LongStrawConfig
from longstraw.data.supervised.records import UnsuitedRows
from longstraw.errors import UserError
from longstraw.evaluate.frozen import load_frozen, require_finite
from longstraw.evaluate.methods import ByLoss, ByReward, Method
from longstraw.evaluate.results import SUMMARY, Evaluation, Result, is_replaceable, write_summary
from longstraw.evaluate.target import SAMPLING, Candidate, Target
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.model_specs import find_model_spec
from longstraw.records.output import new_folder, replace_json, writing
from longstraw.rewards.conventions import RewardFunction
from longstraw.state.gauges import release


class _LoadFailure(UserError):
    """The fault is one checkpoint's, so the others can go on."""


def evaluate_run(
    run_or_model: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    *,
    base: bool = True,
    reward_funcs: Sequence[str | RewardFunction] = (),
    **settings: Any,
) -> Evaluation:
    """`checkpoint` is best, last, all or a step. A run's own settings hold, but for those that are given.

    A run of a supervised objective is scored by its loss, unless a reward is given or the objective is grpo.
    """
    unset = {"reward": None} if reward_funcs and "reward" not in settings else {}
    by_reward = {"objective": "grpo"} if reward_funcs or settings.get("reward") else {}
    target = Target.find(
        run_or_model, None if checkpoint is None else str(checkpoint), {**by_reward, **settings, **unset}
    )
    config, terminal = target.config, Terminal()
    if not config.eval_data and not (config.eval_fraction and config.train_data):
        raise UserError("eval_data is not set. Give the data to score with --eval_data.")
    seed, start = target.split_seed(), target.base() if base else None
    _warn_of_settings(target, start, terminal)
    inherited = target.trained_with.keys() - settings.keys()
    method = (
        ByLoss(seed, terminal) if config.is_supervised else ByReward(config, seed, terminal, reward_funcs, inherited)
    )
    is_all = len(target.candidates) > 1 or str(checkpoint).lower() == "all"
    try:
        with closing(method):
            return _compare(target, start, method, terminal, is_all)
    except UnsuitedRows as error:
        hint = " To score answers by a reward instead, set objective to grpo." * config.is_causal
        raise UnsuitedRows(f"{error}{hint}") from None


def _warn_of_settings(target: Target, start: Candidate | None, terminal: Terminal) -> None:
    config, usual = target.config, {**LongStrawConfig().model_dump(), **target.trained_with}
    if config.eval_responses == 1 and (unused := sorted(key for key in SAMPLING if getattr(config, key) != usual[key])):
        terminal.warn(f"{unused[0]} is not used, as one response to a row is greedy. To sample, raise eval_responses.")
    if (
        start
        and target.trained_with
        and target.folder
        and read_json(target.folder / "run.json").get("model_was_loaded")
    ):
        terminal.warn(
            f"The run began from a model in memory, which may differ from the base, {start.config.model_name}."
        )


def _compare(target: Target, start: Candidate | None, method: Method, terminal: Terminal, is_all: bool) -> Evaluation:
    top = _top_folder(target)
    scoring, results = _Scoring(method, terminal, top / "evals"), list[Result]()
    before, base_results = scoring.results_of(start, {}, is_base=True) if start else ({}, [])
    for candidate in target.candidates:
        results += scoring.results_of(candidate, before, must_load=len(target.candidates) == 1)[1]
        # After each, so that an interrupted evaluation keeps what it has.
        found = Evaluation(results, base_results, scoring.folder)
        replace_json(scoring.folder / "results.json", found.as_dict())
        if is_all:
            write_summary(results, top, scoring.folder)
    if all(result.get("error") for result in results):
        raise UserError(
            f"No checkpoint could be loaded. The first is {results[0]['checkpoint']}: {results[0]['error']}"
        )
    if base_results and base_results[0].get("error"):
        terminal.warn(f"The base model is left out: {base_results[0]['error']}")
    if is_all and not is_replaceable(top / SUMMARY):
        terminal.warn(f"{top / SUMMARY} is not from longstraw, and is kept. This one is {scoring.folder / SUMMARY}.")
    return found


class _Scoring:
    def __init__(self, method: Method, terminal: Terminal, parent: Path) -> None:
        self._method, self._terminal, self._parent, self._is_first = method, terminal, parent, True

    @cached_property
    def folder(self) -> Path:
        with writing(self._parent):
            return new_folder(self._parent)

    def results_of(
        self, candidate: Candidate, base: Mapping[str, Any], must_load: bool = False, is_base: bool = False
    ) -> tuple[dict[str, Any], list[Result]]:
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
        summaries = {name: self._method.summary(own, base.get(name)) for name, own in scores.items()}
        return scores, [{**names, "data": name, **summary} for name, summary in summaries.items()]

    def _score(self, candidate: Candidate, is_base: bool) -> dict[str, Any]:
        release(self._terminal.device)  # the last one's weights
        with _blaming_checkpoint():
            source = (model_spec := find_model_spec(candidate.config, None)).source
            config = source.settled(candidate.config)
            tokenizer = source.load_tokenizer(config)
        # While no model has taken this data, a fault is likely the data's.
        with _blaming_checkpoint(is_base or not self._is_first):
            sets = self._method.examples(config, source, tokenizer)
        self._is_first, longest = False, max(each.longest for each in sets.values())
        with _blaming_checkpoint():
            context, guard = load_frozen(config, model_spec, tokenizer, longest, self._terminal)
            require_finite(context.model)
        return {
            name: self._method.score(context, guard, each, {"checkpoint": candidate.name, "data": name}, self.folder)
            for name, each in sets.items()
        }


@contextmanager
def _blaming_checkpoint(blames: bool = True) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not blames:
            raise
        raise _LoadFailure(str(error)) from error


def _top_folder(target: Target) -> Path:
    if target.config.output_dir:
        return Path(target.config.output_dir).expanduser().absolute()
    return target.folder if target.folder and os.access(target.folder, os.W_OK) else Path("runs").absolute()
