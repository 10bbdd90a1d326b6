"""`export_run`: a folder that stock transformers loads, proven by loading it."""

import os
import shutil
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from longstraw.config.settings import LongStrawConfig
from longstraw.engine.decode.sampling import end_tokens
from longstraw.errors import UserError
from longstraw.evaluate.target import Target
from longstraw.models.devices import explaining_memory
from longstraw.models.load.loading import explained, without_key_warnings, without_progress_bars
from longstraw.models.load.locating import ADAPTER_CONFIG, KEPT_BASE, is_kept_base, named_base
from longstraw.models.load.opening import merged, open_base, say_nothing, with_adapter
from longstraw.models.load.quantization import is_4_bit
from longstraw.models.load.source import ModelSource
from longstraw.models.save.saving import Saver, save_base, save_whole
from longstraw.models.stock import as_reference, in_float32
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.model_specs import find_model_spec
from longstraw.records.output import writing
from longstraw.state.gauges import HOST, release

_PROBE_TOKENS = 48
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15, "float16": 0.05}  # of the logits' relative error
_PROBE_TEXT = "Is this the same text, with 42 numbers and naïve words?"


@dataclass(frozen=True)
class Export:
    path: Path
    is_adapter: bool
    logit_error: float  # of the reloaded model's logits, relative to the trained model's in float32

    def __str__(self) -> str:
        kind = "the adapter" if self.is_adapter else "the whole model"
        return (
            f"Wrote {kind} to {self.path}. Reloaded by the stock classes, its outputs differ by {self.logit_error:.1e}."
        )


def export_run(
    run_or_model: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    merge: bool = False,
    checkpoint: str | int | None = None,
    dtype: str = "float32",
    **settings: Any,
) -> Export:
    """Whole weights are written in `dtype`. In 16 bits, an update that is small beside its weight rounds away."""
    folder = Path(to).expanduser().absolute()
    if dtype not in _TOLERANCES:
        raise UserError(f"dtype must be one of {', '.join(_TOLERANCES)}.")
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another.")
    config = Target.find(run_or_model, None if checkpoint is None else str(checkpoint), settings).only().config
    source = find_model_spec(config, None).source
    config = source.settled(config).updated({"device": "cpu", "dtype": "float32"})
    is_adapter = source.adapter is not None and not merge
    write = _write_and_check if config.is_causal else _write_and_check_other
    with writing(folder):
        home = folder if folder.exists() else folder.parent  # a mount, a link or the working folder cannot be replaced
        home.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=home))
    try:
        with explaining_memory("Export where the host has room for the model in float32."), without_progress_bars():
            error = write(config, source, scratch / "model", folder, is_adapter, dtype)
        with writing(folder):
            if home == folder:
                for entry in list((scratch / "model").iterdir()):
                    entry.rename(folder / entry.name)
            else:
                (scratch / "model").rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return Export(folder, is_adapter, error)


def _write_and_check(
    config: LongStrawConfig, source: ModelSource, folder: Path, destination: Path, is_adapter: bool, dtype: str
) -> float:
    say, tokenizer = Terminal().say, source.load_tokenizer(config)
    if isinstance(template := (config.chat_template_kwargs or {}).get("chat_template"), str):
        tokenizer.chat_template = tokenizer.get_chat_template(template)
    lm = open_base(config, source, say)
    # The engine also stops at the tokenizer's end token, and transformers only at those of the generation config.
    if (ends := sorted(end_tokens(lm, tokenizer))) != sorted(end_tokens(lm, None)):
        lm.generation_config.eos_token_id = ends
    lm = lm.dequantize() if is_4_bit(lm) and not is_adapter else lm
    model = with_adapter(lm, config, source, say)
    wanted = _logits(model)
    if not wanted.isfinite().all():
        raise UserError("The model's logits are not finite: training had diverged. Export an earlier checkpoint.")
    with writing(destination):
        if is_adapter:
            _write_adapter(model, source, tokenizer, folder, destination)
        else:
            model = merged(model) if isinstance(model, PeftModel) else model
            save_whole(folder, model.to(getattr(torch, dtype)))
            tokenizer.save_pretrained(folder)
    del lm, model
    release(HOST)

    with explained("Nothing was written, as transformers cannot reload the export"), without_key_warnings():
        reloaded = _reload(folder)
        reloaded_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    if _probe(reloaded_tokenizer) != _probe(tokenizer):
        raise UserError("Reloaded by transformers, the export's tokenizer gives other ids. Nothing was written.")
    return _checked_error(_logits(reloaded), wanted, is_adapter, dtype)


@torch.no_grad()
def _write_and_check_other(
    config: LongStrawConfig, source: Any, folder: Path, destination: Path, is_adapter: bool, dtype: str
) -> float:
    """Of an encoder or a denoiser, which the stock classes load as they are."""
    if dtype != "float32":
        raise UserError(f"A model of {config.objective} is exported in float32. Leave dtype unset.")
    model, tokenizer = source.open(config, HOST, Terminal().say), source.load_tokenizer(config)
    wanted = source.probe(model)
    model = merged(model) if isinstance(model, PeftModel) and not is_adapter else model
    with writing(destination):
        source.saver.save(folder, model, model.state_dict())
        if tokenizer is not None:
            tokenizer.save_pretrained(folder / source.saver.tokenizer_folder)
    config = config.updated({"model_name": folder, "tokenizer_name": None, "text_encoder_name": None})
    again = find_model_spec(config, None).source
    return _checked_error(again.probe(again.open(config, HOST, say_nothing)), wanted, is_adapter, dtype)


def _checked_error(found: Tensor, wanted: Tensor, is_adapter: bool, dtype: str) -> float:
    error = float((found - wanted).norm() / wanted.norm())
    if not error <= _TOLERANCES["float32" if is_adapter else dtype]:
        remedy = "" if is_adapter or dtype == "float32" else " Export it in float32."
        raise UserError(
            f"Reloaded by transformers, the export's logits differ by {error:.1e}. Nothing was written.{remedy}"
        )
    return error


def _write_adapter(model: PeftModel, source: ModelSource, tokenizer: Any, folder: Path, destination: Path) -> None:
    """An adapter holds no RoPE settings and no quantization. A base with those, or one in a run, comes with it."""
    assert source.location is not None
    saver, is_kept = Saver().after_loading(source), is_kept_base(Path(source.location.base))
    if saver.extended_config or source.foreign or source.is_resized or is_kept or is_4_bit(model):
        save_base(folder / KEPT_BASE, model)
        model.active_peft_config.base_model_name_or_path = str(destination / KEPT_BASE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Could not find a config file")  # the base is not at its destination yet
        replace(saver, extended_config=None).save(folder, model, model.state_dict())
        tokenizer.save_pretrained(folder)


def _reload(folder: Path) -> Any:
    """In the type that it was written in, as a user would get it. An adapter's base is taken in float32."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return AutoModelForCausalLM.from_pretrained(folder)
    base = folder / KEPT_BASE if (folder / KEPT_BASE).is_dir() else named_base(folder)
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), folder)


@torch.no_grad()
def _logits(model: Any) -> Tensor:
    """Computed in float32, so that only the weights and the config can differ."""
    lm = model.get_base_model() if isinstance(model, PeftModel) else model
    size = len(lm.get_input_embeddings().weight)
    length = min(_PROBE_TOKENS, getattr(lm.config.get_text_config(), "max_position_embeddings", None) or _PROBE_TOKENS)
    ids = torch.randint(size // 4, size // 2, (1, length), generator=torch.Generator().manual_seed(0))
    with in_float32(lm), as_reference(lm):
        logits = lm(input_ids=ids, use_cache=False).logits.float()
    return logits - logits.mean(-1, keepdim=True)


def _probe(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer(_PROBE_TEXT).input_ids, tokenizer.get_added_vocab(), tokenizer.chat_template
