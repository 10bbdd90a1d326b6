"""What it is to score and to sample during a run: by a reward, or by the objective's own loss."""

from collections import defaultdict
from functools import partial
from typing import Any, Protocol

from longstraw.evaluate.by_loss import LossEvaluator
from longstraw.evaluate.generator import Generator
from longstraw.evaluate.score import Generation, RowScore, RowScores, score_examples, summarize
from longstraw.objectives.supervised.objective import Supervised
from longstraw.records.lines import read_lines
from longstraw.records.output import replacing, writing
from longstraw.train.learner import Learner
from longstraw.train.run_folder import IMAGES, RunFolder
from longstraw.train.setup.inputs import Inputs, RewardInputs


class Evaluator(Protocol):
    measure: str  # the field of a score that says which step is best
    sign: int  # 1 if more of it is better
    has_samples: bool

    def score(self, step: int, name: str) -> dict[str, Any]:
        """Of the set of that name."""
        ...

    def samples(self, step: int) -> list[dict[str, Any]]: ...


def examiner_of(learner: Learner, inputs: Inputs, folder: RunFolder) -> Evaluator:
    if isinstance(inputs, RewardInputs):
        return _ByReward(Generator(learner.context, learner.guard, learner.objective.release), inputs, folder)
    assert isinstance(learner.objective, Supervised)
    return _ByLoss(LossEvaluator(learner.objective, learner.guard), inputs, folder)


class _ByReward:
    measure, sign, has_samples = "reward", 1, False  # every step has its own

    def __init__(self, generator: Generator, inputs: RewardInputs, folder: RunFolder) -> None:
        self._generator, self._inputs, self._folder = generator, inputs, folder

    def score(self, step: int, name: str) -> dict[str, Any]:
        inputs, record = self._inputs, partial(self._record, {"step": step, "data": name})
        scores = score_examples(self._generator, inputs.evals[name], inputs.data.scorer, record)
        return summarize(scores, inputs.config.pass_threshold, self._first_scores(name) if step else None)

    def samples(self, step: int) -> list[dict[str, Any]]:
        return []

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


class _ByLoss:
    measure, sign = "loss", -1

    def __init__(self, assessor: LossEvaluator, inputs: Inputs, folder: RunFolder) -> None:
        self._assessor, self._sets, self._folder, config = assessor, inputs.evals, folder, inputs.config
        self.has_samples = bool(config.sample_prompts or config.sample_steps or assessor.objective.samples_unasked)
        shown = next(iter(inputs.evals.values()), inputs.train)
        self._prompts = assessor.objective.prompts(shown) if self.has_samples else []

    def score(self, step: int, name: str) -> dict[str, Any]:
        return self._assessor.loss(self._sets[name])

    def samples(self, step: int) -> list[dict[str, Any]]:
        lines = self._assessor.samples(self._prompts)
        for line in (line for line in lines if "image" in line):
            image, line["image"] = line["image"], f"{IMAGES}/step-{step:06d}.png"
            with writing(self._folder.path):
                (self._folder.path / IMAGES).mkdir(exist_ok=True)
            with replacing(self._folder.path / line["image"]) as path:
                image.save(path, "PNG")
        return lines
