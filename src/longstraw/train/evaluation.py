"""Evaluation between training steps: scoring the held-out sets, drawing samples, and naming the best step."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

from longstraw.evaluate.evaluator import Evaluator, Generation
from longstraw.monitor.terminal import Terminal, number
from longstraw.objectives.inputs import Inputs
from longstraw.records.lines import read_lines
from longstraw.records.manifest import checkpoint_name
from longstraw.records.output import as_json, remove, replace_json, replacing, writing
from longstraw.records.output_dir import FINAL, IMAGES
from longstraw.train.checkpoint.random_state import keeping_random_state
from longstraw.train.learner import Learner
from longstraw.train.logging.tracking import Tracking
from longstraw.train.run_folder import RunFolder


class PeriodicEvaluation:
    """Runs the objective's evaluator when it is due. A resumed run does not repeat what its folder has already."""

    def __init__(
        self,
        learner: Learner,
        evaluator: Evaluator,
        inputs: Inputs,
        folder: RunFolder,
        terminal: Terminal,
        tracking: Tracking,
    ) -> None:
        self._learner = learner
        self._evaluator = evaluator
        self._folder = folder
        self._terminal = terminal
        self._tracking = tracking
        self._config = learner.context.config
        self._sets = inputs.evals
        self._timetable = inputs.timetable(self._config)
        self._summaries = {(line["step"], line["data"]): line for line in read_lines(folder.path / "evals.jsonl")}

        first_set = next(iter(inputs.evals.values()), inputs.train)
        self._sample_prompts = evaluator.sample_prompts(first_set)
        self._asked_steps: set[int] = set()
        self._sampled_steps: set[int] = set()
        if self._sample_prompts:
            self._sampled_steps = {line["step"] for line in read_lines(folder.path / "samples.jsonl")}
        self.best: dict[str, Any] | None = None  # the best step, and its reward or loss

    def ask_for(self, step: int) -> None:
        """Make scoring due after `step`."""
        if not self._sets:
            self._terminal.warn("A callback asks for an evaluation, but there is no eval_data.")
        self._asked_steps.add(step)

    def is_due(self, step: int) -> bool:
        return self.is_scoring_due(step) or self._is_sampling_due(step)

    def is_scoring_due(self, step: int) -> bool:
        """Return whether the held-out sets are to be scored after `step`.

        The sets are scored before the first step, after the last, and as `eval_steps` and `eval_epochs` say.
        """
        if not self._sets:
            return False
        return (
            step in (0, self._config.num_steps, *self._asked_steps)
            or _is_multiple(step, self._config.steps_of(self._config.eval_steps or 0))
            or self._timetable.completes(step, self._config.eval_epochs)
            or any((step, name) in self._summaries for name in self._sets)  # a previous run began to score it
        )

    def run(self, step: int) -> dict[str, dict[str, Any]]:
        """Score and sample, as far as each is due. If any set is newly scored, return the summaries of all.

        Training draws the same random numbers however often this runs.
        """
        num_summaries = len(self._summaries)
        with self._learner.evaluation_weights():
            if self.is_scoring_due(step):
                for name in self._sets:
                    if (step, name) not in self._summaries:
                        with keeping_random_state(self._learner.device):
                            self._summaries[step, name] = self._score(step, name)
            if self._is_sampling_due(step):
                samples = self._draw_samples(step)
                self._folder.append("samples.jsonl", [{"step": step, **sample} for sample in samples])
                self._tracking.add_samples(step, samples)
        is_new = len(self._summaries) > num_summaries
        return {name: self._summaries[step, name] for name in self._sets} if is_new else {}

    def mean(self, step: int, metric: str) -> float | None:
        """Return the mean of `metric` over the sets that have it at `step`, or None if none has."""
        values = []
        for name in self._sets:
            value = self._summaries.get((step, name), {}).get(metric)
            if value is not None:
                values.append(value)
        return fmean(values) if values else None

    def update_best(self, step: int) -> None:
        """Name `step` as the best if it has scored better than any before it."""
        metric = self._evaluator.metric
        value = self.mean(step, metric)
        if value is None:
            return
        sign = 1 if self._evaluator.higher_is_better else -1
        if not self.best or sign * (value - self.best[metric]) > 0:
            self.set_best({"step": step, metric: value})

    def set_best(self, best: dict[str, Any] | None) -> None:
        """Write `best.json`. A step whose weights the folder does not hold cannot be the best, and is ignored."""
        best_file = self._folder.path / "best.json"
        if best and (weights := self._saved_weights(best["step"])):
            self.best = best
            replace_json(best_file, {**best, "path": weights})
        elif not self.best and best_file.exists():
            remove(best_file)

    def _saved_weights(self, step: int) -> str | None:
        """Return the subfolder that has the weights of `step`, if one has."""
        if step == self._config.num_steps and (self._folder.path / FINAL).exists():
            return FINAL
        name = checkpoint_name(step)
        return name if (self._folder.path / name).exists() else None

    def _is_sampling_due(self, step: int) -> bool:
        if not self._sample_prompts or step == 0 or step in self._sampled_steps:
            return False
        is_last = step == self._config.num_steps
        return is_last or self.is_scoring_due(step) or _is_multiple(step, self._config.sample_steps)

    def _score(self, step: int, name: str) -> dict[str, Any]:
        """Score one set, report the result, and return its summary."""
        scores = self._evaluator.score(self._sets[name], partial(self._record_generations, step, name))
        base_scores = self._evaluator.scores_from(self._first_generations(name)) if step else None
        summary = as_json(self._evaluator.summarize(scores, base_scores))

        self._folder.append("evals.jsonl", [{"step": step, "data": name, **summary}])
        metrics = [metric for metric in (self._evaluator.metric, "perplexity") if metric in summary]
        shown = "  ".join(f"{metric} {number(summary[metric], '.3f')}" for metric in metrics)
        self._terminal.say(f"eval at step {step}  {name}  {shown} on {summary['examples']:,} rows")
        self._tracking.add_eval(step, name, summary)
        return summary

    def _record_generations(self, step: int, name: str, lines: list[Generation]) -> None:
        self._folder.append("generations.jsonl", [{"step": step, "data": name, **line} for line in lines])

    def _first_generations(self, name: str) -> Iterator[Generation]:
        """Yield what the model answered to this set before the first step."""
        for line in read_lines(self._folder.path / "generations.jsonl"):
            if line["step"]:
                return
            if line["data"] == name:
                yield line

    def _draw_samples(self, step: int) -> list[dict[str, Any]]:
        """Return the lines for `samples.jsonl`. An image is saved, and replaced by its file's name."""
        lines = self._evaluator.samples(self._sample_prompts)
        for line in lines:
            if "image" in line:
                image = line["image"]
                line["image"] = f"{IMAGES}/step-{step:06d}.png"
                with writing(self._folder.path):
                    (self._folder.path / IMAGES).mkdir(exist_ok=True)
                with replacing(self._folder.path / line["image"]) as path:
                    image.save(path, "PNG")
        return lines


def _is_multiple(step: int, every: int | None) -> bool:
    return step % every == 0 if every else False
