"""The training loop."""

import time
from functools import partial
from statistics import fmean
from typing import Any

from longstraw.data.order import Order, batches_per_pass
from longstraw.evaluate.score import Generation, RowScores, score_examples, summarize
from longstraw.models.locating import BASE_CONFIG
from longstraw.models.saving import Saver
from longstraw.objectives.grpo.objective import Grpo
from longstraw.objectives.interface import Objective
from longstraw.objectives.policy import Policy
from longstraw.plan.placement import TIERS
from longstraw.runtime.answering import Answerer
from longstraw.runtime.guard import Guard
from longstraw.runtime.output import replace_json
from longstraw.runtime.terminal import Terminal, number
from longstraw.state.gauges import HOST, peak_bytes, used_bytes
from longstraw.train.inputs import Inputs
from longstraw.train.optimizer import Optimizer
from longstraw.train.run_folder import RunFolder
from longstraw.train.schedule import learning_rate

PHASES = ("read", "sample", "reward", "reference", "replay", "sweep", "update")


class Loop:
    def __init__(
        self,
        policy: Policy,
        inputs: Inputs,
        optimizer: Optimizer,
        folder: RunFolder,
        saver: Saver,
        terminal: Terminal,
        guard: Guard,
    ) -> None:
        self._optimizer, self._saver, self._guard = optimizer, saver, guard
        self._policy, self._inputs, self._folder, self._terminal = policy, inputs, folder, terminal
        self._config = policy.config
        assert self._config.num_steps is not None
        self._num_steps = inputs.data.scorer.state.max_steps = self._config.num_steps
        self._objective: Objective = Grpo(policy, inputs.data.scorer)
        self._order = Order(self._config, inputs.train.documents().tolist())
        self._steps_done = self._saved_step = 0
        self._first_scores: dict[str, RowScores] = {}
        self._best: float | None = None

    def run(self) -> tuple[float | None, float | None]:
        """Train, and return the mean score on the data to be scored, before and after."""
        before = self._evaluate()
        try:
            for step in range(1, self._num_steps + 1):
                self._step(step)
                if self._config.eval_steps and step % self._config.eval_steps == 0 and step < self._num_steps:
                    self._remember(self._save(), self._evaluate())
        except BaseException:
            if self._steps_done > self._saved_step:
                self._save()
            raise
        finally:
            self._objective.release()
        if self._config.eval_steps and self._num_steps % self._config.eval_steps == 0:
            self._save()
        final, after = self._save("final"), self._evaluate()
        self._remember(final, after)
        return before, after

    def _step(self, step: int) -> None:
        config, examples, terminal = self._config, self._inputs.train, self._terminal
        terminal.take_seconds()
        self._policy.restart_counts()
        started = time.perf_counter()
        indices = self._order.batch((step - 1) // self._objective.steps_per_batch)

        backward = partial(self._objective.backward, step, [examples[i] for i in indices], self._optimizer.loss_scale)
        result = self._guard.redoing(self._policy, backward, undo=self._undo)
        with terminal.phase("update", 1, "updates"):
            update = self._optimizer.step(learning_rate(config, step), result.gradient_factor)

        state = self._inputs.data.scorer.state
        state.global_step = self._steps_done = step
        state.epoch = step / self._objective.steps_per_batch / batches_per_pass(len(examples), config.prompts_per_step)
        seconds = terminal.take_seconds()
        metrics = {
            **result.metrics,
            **update,
            "step": step,
            "epoch": state.epoch,
            "time/step": time.perf_counter() - started,
            **{f"time/{phase}": seconds.get(phase, 0.0) for phase in PHASES},
            **{f"memory/tier/{tier}_bytes": self._policy.usage.peak_bytes[tier] for tier in TIERS},
            "memory/moved_bytes": self._policy.usage.moved_bytes,
            **{f"tokens/{work}": self._policy.tokens[work] for work in ("read", "kept", "swept", "reference")},
            "memory/host_bytes": used_bytes(HOST),
            "memory/predicted_peak_bytes": self._guard.predicted_bytes,
            "memory/redone": self._guard.redone,
            **self._policy.sizes.settings,
            "memory/peak_bytes": peak_bytes(terminal.device),
        }
        self._folder.append("samples.jsonl", ({"step": step, **sample} for sample in result.samples))
        self._folder.append("metrics.jsonl", [{"step": step, **dict(sorted(metrics.items()))}])
        terminal.show_step(metrics, self._num_steps)
        self._optimizer.require_progress()

    def _undo(self) -> None:
        self._optimizer.clear_gradient()
        self._objective.release()

    def _evaluate(self) -> float | None:
        step, rewards = self._steps_done, []
        for name, examples in self._inputs.tokenized.evals.items():
            shared = {"step": step, "data": name}
            record = partial(self._append_generations, shared)
            answerer = Answerer(self._policy, self._guard, self._objective.release)
            scores = score_examples(answerer, examples, self._inputs.data.scorer, record)
            summary = summarize(scores, self._config.pass_threshold, self._first_scores.get(name))
            self._first_scores.setdefault(name, scores)
            self._folder.append("evals.jsonl", [{**shared, **summary}])
            reward = f"reward {number(summary['reward'], '.3f')} on {summary['examples']:,} rows"
            self._terminal.say(f"eval at step {step}  {name}  {reward}")
            rewards += [] if summary["reward"] is None else [summary["reward"]]
        return fmean(rewards) if rewards else None

    def _append_generations(self, shared: dict[str, Any], lines: list[Generation]) -> None:
        self._folder.append("generations.jsonl", ({**shared, **line} for line in lines))

    def _remember(self, name: str, reward: float | None) -> None:
        if reward is not None and (self._best is None or reward > self._best):
            self._best = reward
            replace_json(self._folder.path / "best.json", {"step": self._steps_done, "reward": reward, "path": name})

    def _save(self, name: str | None = None) -> str:
        """As a checkpoint, unless it is named."""
        name = name or f"checkpoints/step-{self._steps_done:06d}"
        model, tokenizer = self._policy.model, self._policy.tokenizer
        state = self._optimizer.full_precision_state(model)
        path = self._folder.save_model(name, lambda folder: self._saver.save(folder, model, state, tokenizer))
        self._guard.note_peak("while the weights were saved")
        self._terminal.say(f"saved the weights of step {self._steps_done} in {path}")
        if (path / BASE_CONFIG).exists():
            self._terminal.say(f"load its base model with the config in {path / BASE_CONFIG}, which has the YaRN")
        self._saved_step = self._steps_done
        return name
