"""A diffusers UNet with the frozen parts around it, and saving all as a pipeline's folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from torch import Tensor, nn

from longstraw.models.load.loading import without_progress_bars
from longstraw.models.load.locating import PIPELINE_INDEX

SCHEDULER = "scheduler/scheduler_config.json"
UNET_WEIGHTS = "diffusion_pytorch_model.safetensors"


def latent_shape(unet_config: Any) -> tuple[int, int, int]:
    size = unet_config["sample_size"]
    height, width = (size, size) if isinstance(size, int) else size
    return unet_config["in_channels"], height, width


class Denoiser(nn.Module):
    """Only `unet` is trained. With no `vae` it works on pixels, and with no `text_encoder` on given embeddings."""

    def __init__(
        self, unet: Any, scheduler: Any, vae: Any, text_encoder: Any, tokenizer: Any, files: Mapping[str, Any]
    ) -> None:
        """`files` are the JSON files that its pipeline keeps as they were, by their paths."""
        super().__init__()
        self.unet, self.vae, self.text_encoder = unet, vae, text_encoder
        self.scheduler, self.tokenizer, self.files = scheduler, tokenizer, files
        if tokenizer is not None:
            self.blank_caption: list[int] = tokenizer("").input_ids
            self._padding, self._length = tokenizer.pad_token_id or 0, tokenizer.model_max_length
        for part in filter(None, (vae, text_encoder)):
            part.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self.unet.device

    @property
    def dtype(self) -> torch.dtype:
        return self.unet.dtype

    @torch.no_grad()
    def embed(self, captions: Sequence[Sequence[int]]) -> Tensor:
        """As Stable Diffusion does: padded to one length, all of which the denoiser attends to."""
        ids = torch.tensor([[*own, *[self._padding] * (self._length - len(own))] for own in captions])
        mask = torch.arange(self._length) < torch.tensor([[len(own)] for own in captions])
        masks = getattr(self.text_encoder.config, "use_attention_mask", False)
        return self.text_encoder(ids.to(self.device), attention_mask=mask.to(self.device) if masks else None)[0].float()

    @torch.no_grad()
    def encode(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """From bytes to latents. `noise` draws them from the VAE's distribution."""
        images = pixels.to(self.device) / 127.5 - 1
        if self.vae is None:
            return images
        with torch.autocast(self.device.type, enabled=False):  # VAEs overflow in float16
            found = self.vae.encode(images).latent_dist
        return (found.mean + found.std * noise - (self.vae.config.shift_factor or 0)) * self.vae.config.scaling_factor

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """To bytes."""
        if self.vae is not None:
            unscaled = latents / self.vae.config.scaling_factor + (self.vae.config.shift_factor or 0)
            latents = torch.cat([self.vae.decode(one).sample for one in unscaled.split(1)])
        return ((latents + 1) * 127.5).nan_to_num().round().clamp(0, 255).byte()


@dataclass(frozen=True)
class DenoiserSaver:
    tokenizer_folder: ClassVar[str] = "tokenizer"

    def save(self, folder: Path, model: Denoiser, state: Mapping[str, Tensor]) -> None:
        model.unet.save_config(folder / "unet")
        save_file(_plain_weights(model.unet, state), folder / "unet" / UNET_WEIGHTS, metadata={"format": "pt"})
        parts = {"vae": model.vae, "text_encoder": model.text_encoder}
        with without_progress_bars():
            for name, part in parts.items():
                if part is not None:
                    part.save_pretrained(folder / name)
        classes = {
            name: [None, None] if part is None else [type(part).__module__.partition(".")[0], type(part).__name__]
            for name, part in {**parts, "unet": model.unet, "tokenizer": model.tokenizer}.items()
        }
        others = {
            name: [None, None] if isinstance(own, list) else own for name, own in model.files[PIPELINE_INDEX].items()
        }
        index = {**others, **classes, "scheduler": ["diffusers", model.files[SCHEDULER]["_class_name"]]}
        for name, content in {**model.files, PIPELINE_INDEX: index}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def _plain_weights(unet: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With any LoRA merged in, so that stock diffusers loads them."""
    found = {name.removeprefix("unet."): own for name, own in state.items() if name.startswith("unet.")}
    for name, layer in unet.named_modules():
        if isinstance(layer, BaseTunerLayer):
            down, up = (found.pop(f"{name}.lora_{side}.default.weight") for side in "AB")
            base = found[f"{name}.base_layer.weight"]
            found[f"{name}.base_layer.weight"] = base.addmm(up, down, alpha=layer.scaling["default"])
    return {name.replace(".base_layer.", "."): own.contiguous() for name, own in found.items()}
