"""Scoring and sampling during a run, and which step did best. What the run folder has is not done again."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

from longstraw.data.timetable import Timetable
from longstraw.evaluate.evaluator import Evaluator, Generation
from longstraw.monitor.terminal import Terminal, number
from longstraw.objectives.inputs import Inputs
from longstraw.records.lines import read_lines
from longstraw.records.manifest import checkpoint_name
from longstraw.records.output import as_json, remove, replace_json, replacing, writing
from longstraw.train.checkpoint.random_state import keeping_random_state
from longstraw.train.learner import Learner
from longstraw.train.logging.tracking import Tracking
from longstraw.train.run_folder import FINAL, IMAGES, RunFolder


class HeldOut:
    def __init__(
        self,
        learner: Learner,
        evaluator: Evaluator,
        inputs: Inputs,
        folder: RunFolder,
        terminal: Terminal,
        tracking: Tracking,
    ) -> None:
        self._learner, self._evaluator, self._folder, self._terminal = learner, evaluator, folder, terminal
        self._tracking, self._sets, self._config = tracking, inputs.evals, learner.context.config
        self._timetable = Timetable(self._config, len(inputs.train))
        self._scores = {(line["step"], line["data"]): line for line in read_lines(folder.path / "evals.jsonl")}
        self._sample_prompts = evaluator.sample_prompts(next(iter(inputs.evals.values()), inputs.train))
        samples = read_lines(folder.path / "samples.jsonl") if self._sample_prompts else ()
        self._sampled = {line["step"] for line in samples}
        self.best: dict[str, Any] | None = None  # its step, and its reward or loss

    def scores(self, step: int) -> bool:
        config, is_begun = self._config, any((step, name) in self._scores for name in self._sets)
        is_due = not step % (config.eval_steps or step + 1) or self._timetable.completes(step, config.eval_epochs)
        return bool(self._sets) and (is_begun or is_due or step == config.num_steps)

    def is_due(self, step: int) -> bool:
        return self.scores(step) or self._samples(step)

    def examine(self, step: int) -> None:
        """Training draws the same random numbers however often this runs."""
        with self._learner.as_judged():
            for name in self._sets if self.scores(step) else ():
                if (step, name) not in self._scores:
                    with keeping_random_state(self._terminal.device):
                        self._scores[step, name] = self._score(step, name)
            if self._samples(step):
                samples = self._draw_samples(step)
                self._folder.append("samples.jsonl", [{"step": step, **sample} for sample in samples])
                self._tracking.add_samples(step, samples)

    def mean(self, step: int, measure: str) -> float | None:
        """Over the sets."""
        found = [own for name in self._sets if (own := self._scores.get((step, name), {}).get(measure)) is not None]
        return fmean(found) if found else None

    def consider(self, step: int) -> None:
        measure, sign = self._evaluator.metric, 1 if self._evaluator.higher_is_better else -1
        if (own := self.mean(step, measure)) is not None and (not self.best or sign * (own - self.best[measure]) > 0):
            self.name_best({"step": step, measure: own})

    def name_best(self, best: dict[str, Any] | None) -> None:
        """Only weights that the folder holds can be the best."""
        record, path = self._folder.path / "best.json", ""
        if best:
            is_final = best["step"] == self._config.num_steps and (self._folder.path / FINAL).exists()
            path = FINAL if is_final else checkpoint_name(best["step"])
        if best and (self._folder.path / path).exists():
            self.best = best
            replace_json(record, {**best, "path": path})
        elif not self.best and record.exists():
            remove(record)

    def _samples(self, step: int) -> bool:
        config = self._config
        is_due = self.scores(step) or step == config.num_steps or not step % (config.sample_steps or step + 1)
        return bool(self._sample_prompts) and bool(step) and is_due and step not in self._sampled

    def _score(self, step: int, name: str) -> dict[str, Any]:
        scores = self._evaluator.score(self._sets[name], partial(self._record_generations, step, name))
        base = self._evaluator.scores_from(self._first_generations(name)) if step else None
        summary, measure = as_json(self._evaluator.summarize(scores, base)), self._evaluator.metric
        self._folder.append("evals.jsonl", [{"step": step, "data": name, **summary}])
        shown = "  ".join(f"{own} {number(summary[own], '.3f')}" for own in (measure, "perplexity") if own in summary)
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
