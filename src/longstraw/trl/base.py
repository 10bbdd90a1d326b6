"""What TRL's trainers have in common: the methods of transformers' `Trainer`, on a `LongStrawTrainer`."""

import os
import shutil
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from accelerate import PartialState
from transformers import TrainingArguments, set_seed
from transformers.trainer_pt_utils import log_metrics, save_metrics, save_state
from transformers.trainer_utils import TrainOutput

from longstraw.config.runs import is_run
from longstraw.config.settings import LongStrawConfig
from longstraw.config.validators import as_list
from longstraw.errors import UserError
from longstraw.evaluate.export.card import write_card
from longstraw.evaluate.in_memory import score_in_memory
from longstraw.models.load.prepare import prepare_model
from longstraw.models.load.source import ModelSource, find_source
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.registry import OBJECTIVES
from longstraw.records.output import writing
from longstraw.records.output_dir import FINAL, run_path
from longstraw.train.callbacks import Callbacks, eval_metrics
from longstraw.train.result import TrainResult
from longstraw.train.trainer import LongStrawTrainer
from longstraw.trl.fields import Fields, import_trl
from longstraw.trl.loading import open_if_needed
from longstraw.trl.publishing import save_finished, save_present, upload
from longstraw.trl.translation import Settings, balancing, evaluates, resumes, translate

_CALLED_BY_TRLS_LOOP = ("log", "evaluate", "save_model")  # which exist here too


class Trainer:
    """The base of the three trainers. `config` holds the settings that `args` were translated to."""

    objective: ClassVar[str]

    def __init_subclass__(cls) -> None:
        """Refuse a user's subclass whose methods TRL would call, since nothing calls them here."""
        ours = [parent for parent in cls.__mro__ if parent.__module__.startswith("longstraw.")]
        for parent in cls.__mro__[: cls.__mro__.index(ours[0])]:
            theirs = getattr(import_trl(), ours[0].__name__)
            for name, value in vars(parent).items():
                is_unused = name in _CALLED_BY_TRLS_LOOP or (hasattr(theirs, name) and not hasattr(ours[0], name))
                if callable(value) and is_unused:
                    raise UserError(f"{parent.__name__} overrides TRL's {name}, which longstraw's loop never calls.")

    def __init__(
        self,
        model: Any,
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        callbacks: Iterable[Any] | None,
        quantization_config: Any,
        peft_config: Any,
        longstraw: Mapping[str, Any] | None,
        **for_the_trainer: Any,
    ) -> None:
        spec, terminal = OBJECTIVES[self.objective], Terminal()
        assert spec.trl_config is not None
        self.args = args or _default_args(model, spec.trl_config)
        if not isinstance(self.args, TrainingArguments):
            raise UserError(
                f"args must be a trl.{spec.trl_config}. Pass longstraw's own settings as longstraw={{...}}."
            )
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.hub_model_id = self.args.hub_model_id
        self.result: TrainResult | None = None  # of the last run
        self._fields = fields = Fields.of(self.args, spec.trl_config)

        own = dict(longstraw or {})
        settings = {"objective": self.objective, **translate(fields, self.args.world_size)}
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        model, tokenizer, settings = open_if_needed(model, tokenizer, fields, settings | own, quantization_config)
        settings = settings | _adapter_settings(model, peft_config, spec.scopes) | own
        self._callbacks = Callbacks(callbacks or (), self.args, names_each_set=isinstance(eval_dataset, Mapping))
        self._trainer = LongStrawTrainer(
            LongStrawConfig(**settings),
            model=model,
            tokenizer=tokenizer,
            callbacks=self._callbacks,
            peft_config=peft_config,
            **for_the_trainer,
        )
        weight = balancing(fields, self._source.config, "next_token" in spec.scopes, terminal.warn)
        self._trainer.config = self.config.updated({name: value for name, value in weight.items() if name not in own})
        if fields["chat_template_path"]:  # so that it is saved with the model
            self.processing_class.chat_template = settings["chat_template_kwargs"]["chat_template"]
        self.state.is_world_process_zero = self.state.is_local_process_zero = self.is_world_process_zero()
        if self.is_world_process_zero():
            if names := fields.without_effect():
                terminal.say(f"without effect on the result here: {', '.join(names)}")
            self._callbacks.call("on_init_end")

    @property
    def config(self) -> LongStrawConfig:
        return self._trainer.config

    @property
    def state(self) -> Any:
        return self._callbacks.state

    @property
    def control(self) -> Any:
        return self._callbacks.control

    @property
    def model(self) -> Any:
        """The model with its adapter. One that was given by name is loaded when it is first needed."""
        trainer = self._trainer
        if self.result and trainer.model is None:
            raise UserError(
                f"The run sharded its weights, so no rank holds them. Load {self.result.output_dir / FINAL}."
            )
        lacks_adapter = self.config.lora_rank and not hasattr(trainer.model, "peft_config")
        if trainer.model is None or lacks_adapter:
            set_seed(self.config.seed)
            trainer.model, resolved = prepare_model(self._source.settled(self.config), self._source, trainer.model)
            trainer.config = self.config.updated({"reference_adapter": resolved.reference_adapter})
        return trainer.model

    @property
    def processing_class(self) -> Any:
        if self._trainer.tokenizer is None:
            self._trainer.tokenizer = self._source.load_tokenizer(self.config)
        return self._trainer.tokenizer

    @property
    def accelerator(self) -> Any:
        """accelerate's `PartialState`, which has `print`, `is_main_process` and `wait_for_everyone`."""
        return PartialState(cpu=self.args.use_cpu)

    def is_world_process_zero(self) -> bool:
        return self.args.process_index == 0

    def add_callback(self, callback: Any) -> None:
        self._callbacks.add(callback)

    def remove_callback(self, callback: Any) -> None:
        """Remove a callback, or all of a class."""
        own = self._callbacks.callbacks
        own[:] = [each for each in own if each is not callback and type(each) is not callback]

    def train(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None) -> TrainOutput:
        """Train, or go on from the last checkpoint in `output_dir`."""
        settings = self._held_out_data() | self._stored_models()
        if resumes(resume_from_checkpoint, str(self.config.output_dir)):
            settings["resume"] = True
        self.result = None
        self.result = self._trainer.train(self._prepared(self.train_dataset), **settings)
        if self.args.push_to_hub:
            self.push_to_hub()
        last = self.state.log_history[-1] if self.state.log_history else {}
        metrics = {name: value for name, value in last.items() if name != "step"}
        return TrainOutput(self.state.global_step, metrics.get("train_loss", float("nan")), metrics)

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """Score the model as a run does. Each process scores all of the rows by itself."""
        data = self._prepared(self.eval_dataset if eval_dataset is None else eval_dataset)
        if data is None:
            raise UserError("There is nothing to evaluate on. Give eval_dataset.")
        self._trainer.model, self._trainer.tokenizer = self.model, self.processing_class  # which loads them
        config = self.config.updated(self._for_evaluate())
        sets = data if isinstance(data, Mapping) else {"": data}
        summaries = {
            name: score_in_memory(config, self._trainer.user_inputs({"eval_data": rows})) for name, rows in sets.items()
        }
        metrics = {}
        for name, value in eval_metrics(summaries, names_each_set=sets is data).items():
            metrics[metric_key_prefix + name.removeprefix("eval")] = value
        self.log(metrics)
        if self.is_world_process_zero():
            self._callbacks.call("on_evaluate", metrics=metrics, model=self.model)
        return metrics

    def log(self, logs: Mapping[str, float]) -> None:
        if self.is_world_process_zero():
            self._callbacks.log(dict(logs))

    log_metrics, save_metrics, save_state = log_metrics, save_metrics, save_state  # transformers' own

    def create_model_card(self, dataset_name: str | None = None, tags: Any = None, **_: Any) -> None:
        """Write the card of the last run's model to `output_dir`."""
        if self.result and self.is_world_process_zero():
            run = self.result.output_dir
            write_card(run / FINAL, run, self.state.global_step, as_list(tags) or [], _hub_datasets(dataset_name))
            shutil.copy(run / FINAL / "README.md", run)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Save the model or its adapter, with the tokenizer. If `args.push_to_hub` is set, upload it too."""
        if self.is_world_process_zero():
            self._save(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub:
            self.push_to_hub("Model save")

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        *,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        dataset_name: str | None = None,
        tags: str | list[str] | None = None,
        **_for_trls_card: Any,
    ) -> Any:
        """Upload the model and its card to `args.hub_model_id`, or else under the name of `output_dir`."""
        if not self.is_world_process_zero():
            return None
        args = self.args
        repository = self.hub_model_id or run_path(self.config).name
        is_private = args.hub_private_repo if private is None else private
        with TemporaryDirectory(prefix="longstraw-") as folder:
            self._save(Path(folder), as_list(tags) or [], _hub_datasets(dataset_name))
            commit = upload(
                Path(folder),
                repository,
                commit_message,
                token or args.hub_token,
                is_private,
                revision or args.hub_revision,
            )
        self.hub_model_id = commit.repo_url.repo_id
        return commit

    def end(self) -> None:
        """Disconnect the processes that `args` has connected."""
        self.accelerator.destroy_process_group()

    @cached_property
    def _source(self) -> ModelSource:
        return find_source(self.config, self._trainer.model)

    def _save(self, folder: Path, tags: Iterable[str] = (), datasets: Iterable[str] = ()) -> None:
        if self.result:
            save_finished(self.result.output_dir, folder, self.state.global_step, list(tags), list(datasets))
        else:
            save_present(self.model, self.processing_class, folder)

    def _for_evaluate(self) -> Settings:
        """Return any settings that scoring the model in memory needs."""
        return {}

    def _prepared(self, data: Any) -> Any:
        """Return a data set, or a mapping of them, as the run is to read it."""
        return data

    def _stored_models(self) -> Settings:
        """Return the settings that name any other models which were passed in."""
        return {}

    def _held_out_data(self) -> Settings:
        """Return the held-out data as a setting. Several sets are known by their names, and so are saved under them."""
        if self.eval_dataset is None or not evaluates(self._fields):
            return {}
        data = self._prepared(self.eval_dataset)
        if not isinstance(data, Mapping):
            return {"eval_data": data}
        folders = {name: run_path(self.config) / "eval-data" / str(name) for name in data}
        if self._may_store_inputs:
            for name, folder in folders.items():
                with writing(folder):
                    data[name].save_to_disk(folder)
        return {"eval_data": list(folders.values())}

    @property
    def _may_store_inputs(self) -> bool:
        return self.is_world_process_zero() and not is_run(run_path(self.config))


def _hub_datasets(name: str | None) -> list[str]:
    return [name] if name and not Path(name).exists() else []


def _default_args(model: Any, config_name: str) -> Any:
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else model.config.name_or_path
    return getattr(import_trl(), config_name)(f"{Path(name).name}-{config_name.removesuffix('Config')}")


def _adapter_settings(model: Any, peft_config: Any, scopes: Iterable[str]) -> Settings:
    """As in TRL, all weights are trained unless there is an adapter, and one that is given stays in the reference."""
    if hasattr(model, "peft_config"):
        return {"reference_adapter": True} if "reference" in scopes else {}
    return {} if peft_config else {"lora_rank": 0}


def refuse_arguments(**arguments: Any) -> None:
    """Raise for any of TRL's arguments that is given, and that would replace a part of the training loop."""
    for name, value in arguments.items():
        if value not in (None, (None, None)):
            raise UserError(f"{name} cannot be given: longstraw has its own batches, loss, metrics and optimizer.")
