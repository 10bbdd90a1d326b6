"""Scoring the held-out data during a run, and which step did best. What the run folder has is not scored again."""

from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import Any

from longstraw.evaluate.score import Generation, RowScore, RowScores, score_examples, summarize
from longstraw.records.lines import read_lines
from longstraw.records.manifest import checkpoint_name
from longstraw.records.output import remove, replace_json
from longstraw.runtime.answering import Answerer
from longstraw.runtime.terminal import Terminal, number
from longstraw.train.inputs import Inputs
from longstraw.train.random_state import keeping_random_state
from longstraw.train.run_folder import FINAL, RunFolder
from longstraw.train.tracking.tracking import Tracking


class HeldOut:
    def __init__(
        self, answerer: Answerer, inputs: Inputs, folder: RunFolder, terminal: Terminal, tracking: Tracking
    ) -> None:
        self._answerer, self._folder, self._terminal, self._tracking = answerer, folder, terminal, tracking
        self._sets, self._scorer, self._config = inputs.tokenized.evals, inputs.data.scorer, answerer.policy.config
        lines = read_lines(folder.path / "evals.jsonl")
        self._rewards: dict[tuple[int, str], float | None] = {
            (one["step"], one["data"]): one["reward"] for one in lines
        }
        self.best: dict[str, Any] | None = None  # its step and reward

    def is_due(self, step: int) -> bool:
        every, is_begun = self._config.eval_steps, any((step, name) in self._rewards for name in self._sets)
        return bool(self._sets) and (is_begun or step in (0, self._config.num_steps) or not step % (every or step + 1))

    def score(self, step: int) -> None:
        """Training draws the same random numbers however often this runs."""
        for name in self._sets:
            if (step, name) not in self._rewards:
                with keeping_random_state(self._terminal.device):
                    self._rewards[step, name] = self._score(step, name)

    def reward(self, step: int) -> float | None:
        """The mean over the sets."""
        rewards = [reward for name in self._sets if (reward := self._rewards.get((step, name))) is not None]
        return fmean(rewards) if rewards else None

    def consider(self, step: int) -> None:
        if (reward := self.reward(step)) is not None and (self.best is None or reward > self.best["reward"]):
            self.name_best({"step": step, "reward": reward})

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

    def _score(self, step: int, name: str) -> float | None:
        shared = {"step": step, "data": name}
        scores = score_examples(self._answerer, self._sets[name], self._scorer, partial(self._record, shared))
        summary = summarize(scores, self._config.pass_threshold, self._first_scores(name) if step else None)
        self._folder.append("evals.jsonl", [{**shared, **summary}])
        reward = f"reward {number(summary['reward'], '.3f')} on {summary['examples']:,} rows"
        self._terminal.say(f"eval at step {step}  {name}  {reward}")
        self._tracking.add_eval(step, name, summary)
        return summary["reward"]

    def _record(self, shared: dict[str, Any], lines: list[Generation]) -> None:
        self._folder.append("generations.jsonl", ({**shared, **line} for line in lines))

    def _first_scores(self, name: str) -> RowScores:
        """Their rewards alone."""
        rewards = defaultdict(list)
        for line in read_lines(self._folder.path / "generations.jsonl"):
            if line["step"]:
                break
            if line["data"] == name and line["reward"] is not None:
                rewards[line["row"]].append(line["reward"])
        return {row: RowScore(0, 0, own, 0.0) for row, own in rewards.items()}
