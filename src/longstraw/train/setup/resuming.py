"""Resuming: finding the run that a folder holds, taking over its settings, and checking that nothing has changed."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Self

from longstraw.config.runs import read_json, read_record, require_valid_settings, with_implied_settings
from longstraw.config.settings import LongStrawConfig
from longstraw.config.shapes import IdentityShape
from longstraw.config.table import settings_with
from longstraw.config.traits import Trait
from longstraw.config.views import OptimizerSettings
from longstraw.errors import UserError, first_few
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.registry import OBJECTIVES
from longstraw.records.ledger import LEDGER
from longstraw.records.lines import read_lines
from longstraw.records.manifest import DamagedCheckpoint, checkpoint_name, saved_steps, verified
from longstraw.records.output_dir import FINAL, IDENTITY
from longstraw.records.snapshots import snapshot_summary
from longstraw.specs.sizes import DERIVED
from longstraw.train.schedule import depends_on_num_steps
from longstraw.train.setup.identity import Identity, differences

# These values ask for a setting to be derived, so a resumed run takes what the previous one derived.
_TO_BE_DERIVED = {
    "batch_size": "auto",
    "chat_template_date": None,
    "dtype": "auto",
    "lora_alpha": None,
    "lora_target_modules": None,
    "max_context_length": None,
    "num_steps": None,
    "reward_weights": None,
}
_NOT_INHERITED = settings_with(Trait.NOT_RESUMED)
_MAY_CHANGE = settings_with(Trait.MAY_CHANGE_ON_RESUME)
_SET_DEFAULTS = settings_with(Trait.SETS_DEFAULTS)
_MOST_DIFFERENCES_SHOWN = 5


@dataclass(frozen=True)
class PreviousRun:
    """The run that a folder holds already."""

    folder: Path
    record: dict[str, Any]  # its `run.json`
    identity: Identity
    progress: dict[str, Any] | None  # the progress that its newest intact checkpoint records
    damaged: dict[int, str]  # what is wrong with each newer checkpoint, by its step
    has_steps: bool
    snapshot: dict[str, Any] | None  # the summary of its own snapshot of the step after that checkpoint

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Return the run in `folder`, or None if it has none."""
        if not (folder / "run.json").exists():
            return None
        record = read_record(folder)
        identity = read_json(folder / IDENTITY, IdentityShape)
        require_valid_settings(identity["settings"], folder / IDENTITY)
        identity["settings"] = with_implied_settings(identity["settings"])
        if identity["settings"].get("parser_version") == 1:  # its release did not record the date
            identity["settings"].setdefault("chat_template_date", _first_day(folder))
        progress = None
        damaged = {}
        for step in reversed(saved_steps(folder)):
            try:
                progress = _progress_of(folder / checkpoint_name(step), step)
                break
            except DamagedCheckpoint as error:
                damaged[step] = str(error)
        if progress is None and (folder / FINAL).exists():
            sentences = [
                f"{folder} is finished, and has no whole checkpoint to go on from.",
                *damaged.values(),
                "To train its weights further, give it as model_name, with another output_dir.",
            ]
            raise UserError(" ".join(sentences))
        has_steps = bool(progress or damaged or next(read_lines(folder / "metrics.jsonl"), None))
        snapshot = snapshot_summary(folder, progress["step"] + 1 if progress else 1)
        is_own = snapshot and snapshot["run"] == record.get("id")
        return cls(folder, record, identity, progress, damaged, has_steps, snapshot if is_own else None)

    @property
    def step(self) -> int:
        """Return the step after which the run goes on."""
        return self.progress["step"] if self.progress else 0

    @property
    def settings(self) -> dict[str, Any]:
        return self.identity["settings"]

    def fill_in(self, config: LongStrawConfig, has_reward_funcs: bool) -> LongStrawConfig:
        """Return `config` with this run's value for each setting that it leaves unset.

        If this run has no step yet and `config` names its own data, then `config` describes a new run, and is kept.
        Only the date in its prompts stays, if a snapshot has read them.
        """
        if config.train_data and not self.has_steps:
            if self._repeats_first_step(config) and not config.chat_template_date:
                return config.updated({"chat_template_date": self.settings["chat_template_date"]})
            return config
        explicit = {}
        for name in config.model_fields_set:
            value = getattr(config, name)
            if not (name in _TO_BE_DERIVED and value == _TO_BE_DERIVED[name]):
                explicit[name] = value

        not_inherited = set(_NOT_INHERITED)
        if has_reward_funcs or self.record.get("reward_was_unset"):
            not_inherited.add("reward")
        # Either of these two settings replaces the other.
        if explicit.get("num_train_epochs"):
            not_inherited.add("num_steps")
        if "num_steps" in explicit:
            not_inherited.add("num_train_epochs")

        inherited = {name: value for name, value in self._changed_settings().items() if name not in not_inherited}
        ranks = explicit.get("num_gpus", self.settings["num_gpus"])
        if ranks > 1 and ranks == self.settings["num_gpus"]:  # or else the planner would choose a layout anew
            inherited.setdefault("data_parallel_size", 1)
        elif ranks % inherited.get("data_parallel_size", 1):
            del inherited["data_parallel_size"]
        return LongStrawConfig(**{**inherited, **explicit})

    def last_sizes(self, config: LongStrawConfig) -> dict[str, Any]:
        """Return this run's latest sizes, for those that `config` leaves as auto or sets as the run began."""
        if not (self.has_steps or self._repeats_first_step(config)):
            return {}
        latest = self._latest_sizes or self.settings
        sizes = {}
        for name in DERIVED:
            if name == "kept_tokens":  # kept graphs change no bit of the result, so each run chooses its own number
                continue
            if latest.get(name, "auto") != "auto" and getattr(config, name) in ("auto", self.settings[name]):
                sizes[name] = latest[name]
        return sizes

    def first_sizes(self, config: LongStrawConfig) -> dict[str, Any]:
        """Return the sizes that this run began with, for those whose latest value `config` has taken over.

        They stay in the run's identity, so that the command that began the run can resume it again.
        """
        latest = self._latest_sizes
        return {name: self.settings[name] for name in latest if getattr(config, name) == latest[name]}

    def check_changes(self, identity: Identity, inputs: Inputs, model_was_loaded: bool = False) -> list[str]:
        """Return how a run with `identity` differs from this one. If it does and steps would be lost, raise."""
        # A model that was in memory may have been trained by this very run, and the checkpoint replaces those weights.
        # But where there is no adapter to switch off, its first weights may be needed as the reference.
        config = inputs.config
        has_own_reference = "reference" in config.objective_spec.scopes and config.beta and not config.ref_model_name
        if model_was_loaded and self.progress and not (has_own_reference and _keeps_first_weights(identity, config)):
            identity = {**identity, "first_weights": self.identity["first_weights"]}

        changes = list(differences(self.identity, identity, inputs))
        if changes and self.has_steps:
            shown = first_few(changes, _MOST_DIFFERENCES_SHOWN)
            raise UserError(
                f"Resuming {self.folder} would alter the run: {shown}. Change that back, or start a new "
                "run from its weights: give it as model_name, with another output_dir."
            )
        num_steps = identity["settings"]["num_steps"] or 0
        if num_steps < self.step:
            raise UserError(f"num_steps is {num_steps:,}, but {self.folder} has done {self.step:,} already.")
        return changes

    def changes_schedule(self, settings: OptimizerSettings) -> bool:
        """Return whether `settings` make the learning rate follow another curve than it did in this run."""
        return depends_on_num_steps(settings) and settings.num_steps != self.settings["num_steps"]

    @property
    def _latest_sizes(self) -> dict[str, Any]:
        return (self.snapshot or self.progress or {}).get("sizes", {})

    def _repeats_first_step(self, config: LongStrawConfig) -> bool:
        """Return whether there is a snapshot, and `config` has the settings that it was taken with."""
        given = config.model_dump(mode="json", exclude_unset=True)
        fixed = (name for name in given if name not in _MAY_CHANGE and name not in _TO_BE_DERIVED)
        return bool(self.snapshot) and all(given[name] == self.settings.get(name) for name in fixed if name != "reward")

    def _changed_settings(self) -> dict[str, Any]:
        """Return this run's settings that differ from their defaults."""
        # Some defaults follow from other settings, such as the objective.
        defaults = LongStrawConfig(
            **{name: self.settings[name] for name in _SET_DEFAULTS if name in self.settings}
        ).model_dump(mode="json")
        defaults |= {name: LongStrawConfig.model_fields[name].default for name in _SET_DEFAULTS}
        # Where no responses are sampled, a resumed run may change `batch_size`, and the step's size must not follow it.
        samples_responses = OBJECTIVES[self.settings["objective"]].samples_responses
        defaults["prompts_per_step"] = 1 if samples_responses else None
        return {name: value for name, value in self.settings.items() if name not in defaults or value != defaults[name]}


def _keeps_first_weights(identity: Identity, config: LongStrawConfig) -> bool:
    return config.reference_adapter or not identity.get("has_adapter")


def _first_day(folder: Path) -> str | None:
    """Return the local date on which the run in `folder` began, or None if its ledger is lost."""
    first_mark = next(read_lines(folder / LEDGER), {})
    if "time" not in first_mark:
        return None
    return date.fromtimestamp(first_mark["time"]).isoformat()


def _progress_of(checkpoint: Path, step: int) -> dict[str, Any]:
    """Return a checkpoint's progress, or raise if the checkpoint is damaged."""
    progress = verified(checkpoint)
    if progress["step"] != step:
        raise DamagedCheckpoint(checkpoint, f"it holds step {progress['step']}")
    return progress
