"""Writing each kind of model, and checking that it reloads with the same outputs."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from longstraw.config.settings import LongStrawConfig
from longstraw.engine.decode.sampling import end_tokens
from longstraw.errors import UserError
from longstraw.models.load.loading import auto_class, explained, without_key_warnings
from longstraw.models.load.locating import ADAPTER_CONFIG, KEPT_BASE, is_kept_base, named_base
from longstraw.models.load.opening import merged, open_base, say_nothing, with_adapter
from longstraw.models.load.quantization import is_4_bit
from longstraw.models.load.source import ModelSource
from longstraw.models.save.saving import Saver, save_base, save_whole
from longstraw.models.stock import as_reference, in_float32
from longstraw.models.targets import IGNORED_BY_VLLM, adapted
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.model_specs.base import find_model_spec
from longstraw.records.output import writing
from longstraw.state.gauges import HOST, release

_PROBE_TOKENS = 48
# The largest relative error that a reloaded model's logits may have, for each dtype.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15, "float16": 0.05}
_PROBE_TEXT = "Is this the same text, with 42 numbers and naïve words?"

# Takes the settings, the model's source, the folder to write, the folder that it will be moved to, whether to write
# only the adapter, and the type of whole weights. Returns the relative error of the reloaded model's outputs.
ModelWriter = Callable[[LongStrawConfig, Any, Path, Path, bool, str], float]


def write_causal_lm(
    config: LongStrawConfig, source: ModelSource, folder: Path, destination: Path, is_adapter: bool, dtype: str
) -> float:
    terminal = Terminal()
    say = terminal.say
    tokenizer = source.load_tokenizer(config)
    template = (config.chat_template_kwargs or {}).get("chat_template")
    if isinstance(template, str):
        tokenizer.chat_template = tokenizer.get_chat_template(template)
    lm = open_base(config, source, say)
    # The engine also stops at the tokenizer's end token, and transformers only at those of the generation config.
    ends = end_tokens(lm, tokenizer)
    if ends != end_tokens(lm, None):
        lm.generation_config.eos_token_id = list(ends)
    if is_4_bit(lm) and not is_adapter:
        lm = lm.dequantize()
    model = with_adapter(lm, config, source, say)
    wanted = _logits(model)
    if not wanted.isfinite().all():
        raise UserError("The model's logits are not finite: training had diverged. Export an earlier checkpoint.")
    if is_adapter and IGNORED_BY_VLLM in adapted(model):
        terminal.warn(
            f"This adapter changes {IGNORED_BY_VLLM}. vLLM loads that part and never applies it, so it would serve "
            "another model than the one that was trained. For vLLM, export with --merge."
        )
    with writing(destination):
        if is_adapter:
            _write_adapter(model, source, tokenizer, folder, destination)
        else:
            if isinstance(model, PeftModel):
                model = merged(model)
            save_whole(folder, model.to(getattr(torch, dtype)))
            tokenizer.save_pretrained(folder)
    del lm, model
    release(HOST)

    with explained("Nothing was written, as transformers cannot reload the export"), without_key_warnings():
        reloaded = _reload(folder)
        reloaded_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    if _fingerprint(reloaded_tokenizer) != _fingerprint(tokenizer):
        raise UserError("Reloaded by transformers, the export's tokenizer gives other ids. Nothing was written.")
    return _checked_error(_logits(reloaded), wanted, is_adapter, dtype)


@torch.no_grad()
def write_stock_model(
    config: LongStrawConfig, source: Any, folder: Path, destination: Path, is_adapter: bool, dtype: str
) -> float:
    """Write an encoder or a denoiser, which the stock classes load as they are."""
    if dtype != "float32":
        raise UserError(f"A model of {config.objective} is exported in float32. Leave dtype unset.")
    model = source.open(config, HOST, Terminal().say)
    tokenizer = source.load_tokenizer(config)
    wanted = source.probe(model)
    if isinstance(model, PeftModel) and not is_adapter:
        model = merged(model)
    with writing(destination):
        source.saver.save(folder, model, model.state_dict())
        if tokenizer is not None:
            tokenizer.save_pretrained(folder / source.saver.tokenizer_folder)
    config = config.updated({"model_name": folder, "tokenizer_name": None, "text_encoder_name": None})
    reloaded = find_model_spec(config, None).source
    return _checked_error(reloaded.probe(reloaded.open(config, HOST, say_nothing)), wanted, is_adapter, dtype)


def _checked_error(found: Tensor, wanted: Tensor, is_adapter: bool, dtype: str) -> float:
    error = float((found - wanted).norm() / wanted.norm())
    if not error <= TOLERANCES["float32" if is_adapter else dtype]:
        remedy = "" if is_adapter or dtype == "float32" else " Export it in float32."
        raise UserError(
            f"Reloaded by transformers, the export's logits differ by {error:.1e}. Nothing was written.{remedy}"
        )
    return error


def _write_adapter(model: PeftModel, source: ModelSource, tokenizer: Any, folder: Path, destination: Path) -> None:
    """Write an adapter. It holds no RoPE settings or quantization, so a base with those, or in a run, is copied."""
    assert source.location is not None
    saver = Saver().after_loading(source)
    is_kept = is_kept_base(Path(source.location.base))
    if saver.extended_config or source.foreign or source.is_resized or is_kept or is_4_bit(model):
        save_base(folder / KEPT_BASE, model)
        model.active_peft_config.base_model_name_or_path = str(destination / KEPT_BASE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Could not find a config file")  # the base is not at its destination yet
        replace(saver, extended_config=None).save(folder, model, model.state_dict())
        tokenizer.save_pretrained(folder)


def _reload(folder: Path) -> Any:
    """Load the export as a user would, in the type that it was written in. An adapter's base is in float32."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, use_kernels=False)
    base = folder / KEPT_BASE if (folder / KEPT_BASE).is_dir() else named_base(folder)
    lm = auto_class(AutoConfig.from_pretrained(base)).from_pretrained(base, dtype=torch.float32, use_kernels=False)
    return PeftModel.from_pretrained(lm, folder)


@torch.no_grad()
def _logits(model: Any) -> Tensor:
    """Return logits for a fixed input. They are computed in float32, so that only weights and config matter."""
    lm = model.get_base_model() if isinstance(model, PeftModel) else model
    size = len(lm.get_input_embeddings().weight)
    length = min(_PROBE_TOKENS, getattr(lm.config.get_text_config(), "max_position_embeddings", None) or _PROBE_TOKENS)
    ids = torch.randint(size // 4, size // 2, (1, length), generator=torch.Generator().manual_seed(0))
    with in_float32(lm), as_reference(lm):
        logits = lm(input_ids=ids, use_cache=False).logits.float()
    return logits - logits.mean(-1, keepdim=True)


def _fingerprint(tokenizer: Any) -> tuple[Any, ...]:
    return tokenizer(_PROBE_TEXT).input_ids, tokenizer.get_added_vocab(), tokenizer.chat_template
