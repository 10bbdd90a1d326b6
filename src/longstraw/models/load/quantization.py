"""Loading frozen weights in 4 bits, and loading 4- and 8-bit float checkpoints in 16."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from longstraw.errors import UserError
from longstraw.models.targets import choosers

# Their kernels have no backward pass, but transformers can widen them as it loads.
_WIDENED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}

NF4_BYTES = 1 / 2 + 1 / 64 + 4 / 64 / 256  # a weight, a byte of scale for each 64, and a float for each 256 scales


def stored_format(model_config: Any) -> str | None:
    """How the checkpoint's weights are quantized, if they are."""
    stored = getattr(model_config, "quantization_config", None)
    if not stored:
        return None
    method = (stored if isinstance(stored, dict) else stored.to_dict()).get("quant_method", "bitsandbytes")
    return getattr(method, "value", method)


def is_widened(model_config: Any) -> bool:
    return stored_format(model_config) in _WIDENED


def is_4_bit(model: nn.Module) -> bool:
    return any(type(parameter).__name__ == "Params4bit" for parameter in model.parameters())


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise UserError("4-bit weights need bitsandbytes. Install it with `pip install bitsandbytes`.")


def widening_options(model_config: Any) -> dict[str, Any]:
    """Arguments for `from_pretrained`; none unless the checkpoint is one to widen."""
    if (stored := stored_format(model_config)) in _WIDENED:
        return {"quantization_config": _WIDENED[stored](dequantize=True)}
    return {}


def kept_in_16_bits(lm: Any) -> set[nn.Module]:
    return choosers(lm) | {lm.get_output_embeddings()}


def nf4_options(skeleton: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Arguments for `from_pretrained` that quantize a 16- or 32-bit checkpoint."""
    exact = kept_in_16_bits(skeleton)
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[
            name for name, module in skeleton.named_modules() if module in exact and isinstance(module, nn.Linear)
        ],
    )
    return {"quantization_config": settings}
