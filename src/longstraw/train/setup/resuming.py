"""The run that a folder already holds: its settings, its newest whole checkpoint, and whether this one continues it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from longstraw.config.runs import read_json, read_record
from longstraw.config.settings import LongStrawConfig
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.errors import UserError
from longstraw.objectives.inputs import Inputs
from longstraw.records.lines import read_lines
from longstraw.records.manifest import DamagedCheckpoint, checkpoint_name, saved_steps, verified
from longstraw.records.output_dir import IDENTITY
from longstraw.specs.sizes import DERIVED
from longstraw.train.setup.identity import Identity, differences

# With these values they are derived, and so they take what the run derived.
_LEFT_OPEN = {
    "batch_size": "auto",
    "dtype": "auto",
    "lora_alpha": None,
    "max_context_length": None,
    "num_steps": None,
    "reward_weights": None,
}
_NOT_INHERITED = settings_with(Trait.NOT_RESUMED)
_SET_DEFAULTS = settings_with(Trait.SETS_DEFAULTS)
_MOST_DIFFERENCES = 5  # that are named


@dataclass(frozen=True)
class PreviousRun:
    folder: Path
    record: dict[str, Any]  # its run.json
    identity: Identity
    progress: dict[str, Any] | None  # of its newest whole checkpoint
    damaged: dict[int, str]  # what is wrong with each newer one
    has_steps: bool

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        if not (folder / "run.json").exists():
            return None
        record, identity, progress, damaged = read_record(folder), read_json(folder / IDENTITY), None, {}
        for step in reversed(saved_steps(folder)):
            try:
                progress = _progress_of(folder / checkpoint_name(step), step)
                break
            except DamagedCheckpoint as error:
                damaged[step] = str(error)
        if progress is None and (folder / "final").exists():
            raise UserError(
                f"{folder} is finished, and has no whole checkpoint to go on from. {' '.join(damaged.values())}".strip()
                + " To train its weights further, give it as model_name, with another output_dir."
            )
        has_steps = bool(progress or damaged or next(read_lines(folder / "metrics.jsonl"), None))
        return cls(folder, record, identity, progress, damaged, has_steps)

    @property
    def step(self) -> int:
        return self.progress["step"] if self.progress else 0

    @property
    def settings(self) -> dict[str, Any]:
        return self.identity["settings"]

    def completed(self, config: LongStrawConfig, has_reward_funcs: bool) -> LongStrawConfig:
        """With the run's own value for each setting that is not given. One with no step yet may be told anew."""
        if config.train_data and not self.has_steps:
            return config
        given = {name: getattr(config, name) for name in config.model_fields_set}
        given = {name: value for name, value in given.items() if value != _LEFT_OPEN.get(name, ...)}
        left_out = [*_NOT_INHERITED, *["reward"] * (has_reward_funcs or self.record.get("reward_was_unset", False))]
        left_out += ["num_steps"] * bool(given.get("num_train_epochs")) + ["num_train_epochs"] * ("num_steps" in given)
        defaults = LongStrawConfig(**{name: self.settings[name] for name in _SET_DEFAULTS}).model_dump(mode="json")
        defaults |= {name: LongStrawConfig.model_fields[name].default for name in _SET_DEFAULTS}
        defaults["prompts_per_step"] = 1 if self.settings["objective"] == "grpo" else None  # a batch_size may change
        own = {name: v for name, v in self.settings.items() if name not in left_out and v != defaults.get(name, ...)}
        return LongStrawConfig(**{**own, **given})

    def sizes(self, config: LongStrawConfig) -> dict[str, Any]:
        """Those that it had last, in place of any that are auto or as it began with. Kept graphs change no bit."""
        last = self.progress["sizes"] if self.progress else self.settings if self.has_steps else {}
        names = (name for name in DERIVED if last.get(name, "auto") != "auto" and name != "kept_tokens")
        return {name: last[name] for name in names if getattr(config, name) in ("auto", self.settings[name])}

    def first_sizes(self, config: LongStrawConfig) -> dict[str, Any]:
        """What it began with, of those that `config` has taken over. The same command may give them again."""
        last = self.progress["sizes"] if self.progress else {}
        return {name: self.settings[name] for name in last if getattr(config, name) == last[name]}

    def is_continued_by(self, identity: Identity, inputs: Inputs, was_in_memory: bool = False) -> bool:
        """If not, it is replaced where it has no step to lose, and else this raises.

        A model that `was_in_memory` may have been trained by this very run, and the checkpoint replaces what that
        changed. But with no adapter to switch off, its first weights are needed as the reference.
        """
        if was_in_memory and self.progress and (identity["has_adapter"] or not inputs.config.beta):
            identity = {**identity, "first_weights": self.identity["first_weights"]}
        found = list(differences(self.identity, identity, inputs))
        if found and self.has_steps:
            more = f"; and {len(found) - _MOST_DIFFERENCES} more" * (len(found) > _MOST_DIFFERENCES)
            raise UserError(
                f"Resuming {self.folder} would alter the run: {'; '.join(found[:_MOST_DIFFERENCES])}{more}. Change "
                "that back, or start a new run from its weights: give it as model_name, with another output_dir."
            )
        if (steps := identity["settings"]["num_steps"] or 0) < self.step:
            raise UserError(f"num_steps is {steps:,}, but {self.folder} has done {self.step:,} already.")
        return not found

    def changes_schedule(self, config: LongStrawConfig) -> bool:
        follows_length = not config.lr_scheduler_type.startswith("constant") or 0 < config.warmup_steps < 1
        return follows_length and config.num_steps != self.settings["num_steps"]


def _progress_of(checkpoint: Path, step: int) -> dict[str, Any]:
    progress = verified(checkpoint)
    if progress["step"] != step:
        raise DamagedCheckpoint(checkpoint, f"it holds step {progress['step']}")
    return progress
