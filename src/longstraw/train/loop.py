"""The training loop."""

import time
from dataclasses import asdict
from functools import partial

from longstraw.data.order import batch_indices, batches_per_pass
from longstraw.evaluate.score import Evaluation, evaluate
from longstraw.models.saving import BASE_CONFIG, Saver
from longstraw.objectives.grpo.objective import Grpo
from longstraw.objectives.interface import Objective
from longstraw.objectives.policy import Policy
from longstraw.plan.placement import TIERS
from longstraw.state.gauges import HOST, peak_bytes, used_bytes
from longstraw.state.tier import Usage
from longstraw.train.guard import Guard
from longstraw.train.inputs import Inputs
from longstraw.train.optimizer import Optimizer
from longstraw.train.run_folder import RunFolder
from longstraw.train.schedule import learning_rate
from longstraw.train.terminal import Terminal, number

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
        self._num_steps = inputs.scorer.state.max_steps = self._config.num_steps
        self._objective: Objective = Grpo(policy, inputs.scorer)
        self._steps_done = 0

    def run(self) -> tuple[Evaluation | None, Evaluation | None]:
        """Train, and return the scores on `eval_data` before and after."""
        before = self._evaluate("before")
        self._train()
        self._save("final")
        return before, self._evaluate("after")

    def _train(self) -> None:
        try:
            for step in range(1, self._num_steps + 1):
                self._step(step)
        except BaseException:
            if self._steps_done:
                self._save(f"checkpoints/step-{self._steps_done:06d}")
            raise

    def _step(self, step: int) -> None:
        config, examples, terminal = self._config, self._inputs.train, self._terminal
        terminal.take_seconds()
        self._policy.usages.clear()
        started = time.perf_counter()
        batch = (step - 1) // self._objective.steps_per_batch
        indices = batch_indices(batch, config.prompts_per_step, len(examples), config.seed, config.shuffle_dataset)

        backward = partial(self._objective.backward, step, [examples[i] for i in indices], self._optimizer.loss_scale)
        result = self._guard.redoing(self._policy, backward, undo=self._optimizer.clear_gradient)
        with terminal.phase("update", 1, "updates"):
            update = self._optimizer.step(learning_rate(config, step), result.gradient_factor)

        state = self._inputs.scorer.state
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
            **_tier_metrics(self._policy.usages),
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

    def _evaluate(self, when: str) -> Evaluation | None:
        if self._inputs.eval is None:
            return None
        result = self._guard.redoing(
            self._policy, partial(evaluate, self._policy, self._inputs.eval, self._inputs.scorer)
        )
        self._folder.append("evals.jsonl", [{"step": self._steps_done, **asdict(result)}])
        self._terminal.say(f"eval {when} training  reward {number(result.reward, '.3f')} on {result.examples:,} rows")
        return result

    def _save(self, name: str) -> None:
        model, tokenizer = self._policy.model, self._policy.tokenizer
        state = self._optimizer.full_precision_state(model)
        path = self._folder.save_model(name, lambda folder: self._saver.save(folder, model, state, tokenizer))
        self._guard.note_peak("while the weights were saved")
        self._terminal.say(f"saved the weights of step {self._steps_done} in {path}")
        if (path / BASE_CONFIG).exists():
            self._terminal.say(f"load its base model with the config in {path / BASE_CONFIG}, which has the YaRN")


def _tier_metrics(usages: list[Usage]) -> dict[str, int]:
    held = {tier: max((usage.peak_bytes[tier] for usage in usages), default=0) for tier in TIERS}
    moved = sum(usage.moved_bytes for usage in usages)
    return {**{f"memory/tier/{tier}_bytes": count for tier, count in held.items()}, "memory/moved_bytes": moved}
