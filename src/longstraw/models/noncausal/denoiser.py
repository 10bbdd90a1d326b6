"""A diffusers UNet with the frozen parts around it, and saving them as a pipeline's folder."""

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
    """Return the channels, height and width of the UNet's input."""
    size = unet_config["sample_size"]
    height, width = (size, size) if isinstance(size, int) else size
    return unet_config["in_channels"], height, width


class Denoiser(nn.Module):
    """A UNet, which alone is trained, with its VAE and text encoder.

    With no `vae` it works on pixels, and with no `text_encoder` on given embeddings.
    """

    def __init__(
        self, unet: Any, scheduler: Any, vae: Any, text_encoder: Any, tokenizer: Any, files: Mapping[str, Any]
    ) -> None:
        """Freeze all but the UNet. `files` are the JSON files that the pipeline keeps as they were, by their paths."""
        super().__init__()
        self.unet = unet
        self.vae = vae
        self.text_encoder = text_encoder
        self.scheduler = scheduler
        self.tokenizer = tokenizer
        self.files = files
        if tokenizer is not None:
            self.blank_caption: list[int] = tokenizer("").input_ids
            self._padding_id = tokenizer.pad_token_id or 0
            self._caption_length = tokenizer.model_max_length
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
        """Return the captions' embeddings. As in Stable Diffusion, the UNet attends to their padding too."""
        rows = []
        for caption in captions:
            padding = [self._padding_id] * (self._caption_length - len(caption))
            rows.append([*caption, *padding])
        mask = None
        if getattr(self.text_encoder.config, "use_attention_mask", False):
            lengths = torch.tensor([len(caption) for caption in captions])
            mask = (torch.arange(self._caption_length) < lengths.unsqueeze(1)).to(self.device)
        return self.text_encoder(torch.tensor(rows).to(self.device), attention_mask=mask)[0].float()

    @torch.no_grad()
    def encode(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """Return the latents of images that are given as bytes. `noise` draws them from the VAE's distribution."""
        images = pixels.to(self.device) / 127.5 - 1
        if self.vae is None:
            return images
        with torch.autocast(self.device.type, enabled=False):  # VAEs overflow in float16
            distribution = self.vae.encode(images).latent_dist
        latents = distribution.mean + distribution.std * noise
        return (latents - (self.vae.config.shift_factor or 0)) * self.vae.config.scaling_factor

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Return the images of these latents, as bytes."""
        if self.vae is not None:
            unscaled = latents / self.vae.config.scaling_factor + (self.vae.config.shift_factor or 0)
            latents = torch.cat([self.vae.decode(one).sample for one in unscaled.split(1)])
        return ((latents + 1) * 127.5).nan_to_num().round().clamp(0, 255).byte()


@dataclass(frozen=True)
class DenoiserSaver:
    """Saves a `Denoiser` as a folder that diffusers loads as a pipeline."""

    tokenizer_folder: ClassVar[str] = "tokenizer"

    def save(self, folder: Path, model: Denoiser, state: Mapping[str, Tensor]) -> None:
        """Write the pipeline to `folder`, with the UNet's weights taken from `state`."""
        model.unet.save_config(folder / "unet")
        save_file(_merged_weights(model.unet, state), folder / "unet" / UNET_WEIGHTS, metadata={"format": "pt"})
        parts = {"vae": model.vae, "text_encoder": model.text_encoder}
        with without_progress_bars():
            for name, part in parts.items():
                if part is not None:
                    part.save_pretrained(folder / name)
        for name, content in {**model.files, PIPELINE_INDEX: _pipeline_index(model)}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def _pipeline_index(model: Denoiser) -> dict[str, Any]:
    """Return the pipeline's index, which gives each part's library and class. A part that is not saved has neither."""
    index = {}
    for name, entry in model.files[PIPELINE_INDEX].items():
        index[name] = [None, None] if isinstance(entry, list) else entry
    parts = {"vae": model.vae, "text_encoder": model.text_encoder, "unet": model.unet, "tokenizer": model.tokenizer}
    for name, part in parts.items():
        library = type(part).__module__.partition(".")[0]
        index[name] = [None, None] if part is None else [library, type(part).__name__]
    index["scheduler"] = ["diffusers", model.files[SCHEDULER]["_class_name"]]
    return index


def _merged_weights(unet: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the UNet's weights from `state` with any LoRA merged in, so that stock diffusers loads them."""
    weights = {name.removeprefix("unet."): weight for name, weight in state.items() if name.startswith("unet.")}
    for name, layer in unet.named_modules():
        if isinstance(layer, BaseTunerLayer):
            down = weights.pop(f"{name}.lora_A.default.weight")
            up = weights.pop(f"{name}.lora_B.default.weight")
            base_name = f"{name}.base_layer.weight"
            weights[base_name] = weights[base_name].addmm(up, down, alpha=layer.scaling["default"])
    return {name.replace(".base_layer.", "."): weight.contiguous() for name, weight in weights.items()}
