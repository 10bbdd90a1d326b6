"""`GRPOTrainer`, `SFTTrainer` and `DPOTrainer`, with TRL's arguments in TRL's order.

Each also takes `longstraw`, a mapping of longstraw's own settings, which override those that follow from `args`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from longstraw.errors import UserError
from longstraw.records.output_dir import run_path
from longstraw.trl.base import Trainer, refuse_arguments
from longstraw.trl.publishing import save_present
from longstraw.trl.translation import Settings


class GRPOTrainer(Trainer):
    objective = "grpo"

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., Any] | None = None,
        environment_factory: Any = None,
        *,
        longstraw: Mapping[str, Any] | None = None,
    ) -> None:
        refuse_arguments(optimizers=optimizers)
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            quantization_config,
            peft_config,
            longstraw,
            reward_funcs=reward_funcs,
            reward_processing_classes=reward_processing_classes,
            tools=tools,
            rollout_func=rollout_func,
            environment_factory=environment_factory,
        )


class SFTTrainer(Trainer):
    objective = "sft"

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[Any], str] | None = None,
        *,
        longstraw: Mapping[str, Any] | None = None,
    ) -> None:
        refuse_arguments(
            data_collator=data_collator,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self._formatting_func = formatting_func
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            quantization_config,
            peft_config,
            longstraw,
        )

    def _prepared(self, data: Any) -> Any:
        """Replace each row by the text that `formatting_func` makes of it."""
        if self._formatting_func is None or data is None:
            return data
        if isinstance(data, Mapping):
            return {name: self._prepared(rows) for name, rows in data.items()}
        column, text_of = self.config.text_column or "text", self._formatting_func
        return data.map(lambda row: {column: text_of(row)}, remove_columns=data.column_names)


class DPOTrainer(Trainer):
    objective = "dpo"

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        longstraw: Mapping[str, Any] | None = None,
    ) -> None:
        refuse_arguments(data_collator=data_collator, compute_metrics=compute_metrics, optimizers=optimizers)
        self.ref_model = ref_model
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            quantization_config,
            peft_config,
            longstraw,
        )

    def _for_evaluate(self) -> Settings:
        """Name the reference model, where training has left the model in memory no way back to it."""
        config = self.result.config if self.result else self.config
        if stored := self._stored_models():
            return stored
        if config.ref_model_name or not self.state.global_step:
            return {}
        if config.lora_rank and not config.reference_adapter:
            return {"reference_adapter": False}
        if config.sync_ref_model or not self.config.model_name:
            raise UserError("The reference model is no longer at hand. Pass it as ref_model, or set eval_strategy.")
        return {"ref_model_name": self.config.model_name}

    def _stored_models(self) -> Settings:
        """Every rank loads the reference model, so one that exists only in memory is saved with the run."""
        if self.ref_model is None:
            return {}
        if isinstance(self.ref_model, str | os.PathLike):
            return {"ref_model_name": self.ref_model}
        folder = run_path(self.config) / "reference"
        if self._may_store_inputs:
            save_present(self.ref_model, self.processing_class, folder)
        return {"ref_model_name": folder}
