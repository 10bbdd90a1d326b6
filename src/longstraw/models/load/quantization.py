"""Loading frozen weights in 4 bits, and loading 4- and 8-bit float checkpoints in 16."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from longstraw.errors import UserError
from longstraw.models.targets import grouped_linears, routers_and_indexers

# Their kernels have no backward pass, but transformers can widen them as it loads.
_WIDENED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}

NF4_BYTES = 1 / 2 + 1 / 64 + 4 / 64 / 256  # a weight, a byte of scale for each 64, and a float for each 256 scales


def stored_format(model_config: Any) -> str | None:
    """Return the method by which the checkpoint's weights are quantized, or None if they are not."""
    stored = getattr(model_config, "quantization_config", None)
    if not stored:
        return None
    settings = stored if isinstance(stored, dict) else stored.to_dict()
    method = settings.get("quant_method", "bitsandbytes")
    return getattr(method, "value", method)


def is_widened(model_config: Any) -> bool:
    """Return whether the checkpoint is in a 4- or 8-bit float format that is dequantized as it loads."""
    return stored_format(model_config) in _WIDENED


def is_4_bit(model: nn.Module) -> bool:
    """Return whether the model holds weights that bitsandbytes has quantized to 4 bits."""
    return any(type(parameter).__name__ == "Params4bit" for parameter in model.parameters())


def require_bitsandbytes() -> None:
    """Raise `UserError` unless bitsandbytes is installed."""
    if find_spec("bitsandbytes") is None:
        raise UserError("4-bit weights need bitsandbytes. Install it with `pip install bitsandbytes`.")


def widening_options(model_config: Any) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` dequantizes the checkpoint, if it is one to widen."""
    if (stored := stored_format(model_config)) in _WIDENED:
        return {"quantization_config": _WIDENED[stored](dequantize=True)}
    return {}


def kept_in_16_bits(lm: Any) -> set[nn.Module]:
    """Return the modules that are not quantized even if they are linear layers."""
    return routers_and_indexers(lm) | grouped_linears(lm) | {lm.get_output_embeddings()}


def nf4_options(skeleton: Any, dtype: torch.dtype) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` quantizes a 16- or 32-bit checkpoint."""
    kept = kept_in_16_bits(skeleton)
    skipped = [name for name, module in skeleton.named_modules() if module in kept and isinstance(module, nn.Linear)]
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )
    return {"quantization_config": settings}
