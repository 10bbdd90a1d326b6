"""A text-conditioned denoiser's loss, as its scheduler defines it, and sampling with classifier-free guidance."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.pictures import Pictures, caption_ids
from longstraw.errors import UserError
from longstraw.models.noncausal.denoiser import latent_shape
from longstraw.objectives.supervised.batched import Batched
from longstraw.objectives.supervised.objective import SAMPLED_ROWS, Reading

IMAGES_PER_CAPTION = 4


class Diffusion(Batched):
    unit = "images"
    samples_unasked = True

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._model: Any = context.model
        self._shape = latent_shape(context.model.get_submodule("unet").config)

    @staticmethod
    def read(data: Any, setting: str, reading: Reading) -> ArraySet:
        return Pictures(data, setting, reading.config, reading.tokenizer, reading.source.shapes, reading.progress)

    @property
    def trained(self) -> torch.nn.Module:
        return self._model.unet

    def count(self, example: Arrays) -> int:
        return 1

    def draws(self, example: Arrays) -> tuple[Tensor, ...]:
        """Its time, whether it loses its caption, its noise, and the VAE's."""
        generator = self.generator(example)
        time = torch.randint(self._model.scheduler.config.num_train_timesteps, (), generator=generator)
        is_dropped = torch.rand((), generator=generator) < self.config.condition_dropout * bool(self.step)
        return time, is_dropped, *torch.randn(2, *self._shape, generator=generator)

    def loss(self, examples: Sequence[Arrays]) -> Tensor:
        model, scheduler = self._model, self._model.scheduler
        drawn = zip(*map(self.draws, examples), strict=True)
        times, is_dropped, noise, spread = (torch.stack(own).to(model.device) for own in drawn)
        has_pixels = "pixels" in examples[0]
        clean = model.encode(_stacked(examples, "pixels"), spread) if has_pixels else _stacked(examples, "latents")
        clean, (text, blank) = clean.to(model.device), self._conditions(examples)
        noisy = scheduler.add_noise(clean, noise, times)
        found = model.unet(noisy, times, torch.where(is_dropped[:, None, None], blank, text)).sample
        targets = {"epsilon": noise, "sample": clean, "v_prediction": scheduler.get_velocity(clean, noise, times)}
        return (found.float() - targets[scheduler.config.prediction_type]).square().flatten(1).mean(1).sum()

    def prompts(self, examples: ArraySet) -> list[Arrays]:
        given = [{"ids": caption_ids(self._model.tokenizer, text)} for text in self.config.sample_prompts or ()]
        if any(len(one["ids"]) > (self.config.max_context_length or 0) for one in given):
            raise UserError("One of sample_prompts is longer than max_context_length. Shorten it.")
        return given or list(islice(examples, SAMPLED_ROWS))

    @torch.no_grad()
    def draw(self, prompts: Sequence[Arrays]) -> Tensor:
        """`[prompts, images, channels, height, width]` in bytes, from the same noise each time."""
        self.step, size = 0, self.context.sizes.replay_batch_size
        rows = [
            {**one, "index": np.array([n])}
            for n, one in enumerate(p for p in prompts for _ in range(IMAGES_PER_CAPTION))
        ]
        with self.context.monitor.phase("sample", len(rows) * self.config.num_inference_steps, "steps") as progress:
            images = [self._denoised(rows[start : start + size], progress) for start in range(0, len(rows), size)]
        return torch.cat(images).unflatten(0, (len(prompts), -1))

    def shown(self, prompts: Sequence[Arrays], drawn: Tensor) -> list[dict[str, Any]]:
        """One grid, with a row for each prompt. Of latents with no VAE, it shows the first three channels."""
        grid = drawn.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        image = Image.fromarray((grid[..., :3] if grid.size(-1) >= 3 else grid[..., 0]).numpy())
        captions = [
            self._model.tokenizer.decode(one["ids"].tolist(), skip_special_tokens=True)
            if "ids" in one
            else f"the embeddings of row {one['index'][0]}"
            for one in prompts
        ]
        return [{"prompt": "\n".join(captions), "image": image}]

    def _denoised(self, prompts: Sequence[Arrays], progress: Any) -> Tensor:
        from diffusers import DDIMScheduler

        model, scale = self._model, self.config.guidance_scale
        # Guidance pushes pixels out of their range. Latents have none.
        clips = model.scheduler.config.clip_sample or (model.vae is None and self._shape[0] in (1, 3))
        scheduler = DDIMScheduler.from_config(model.scheduler.config, clip_sample=clips, timestep_spacing="trailing")
        scheduler.set_timesteps(min(self.config.num_inference_steps, scheduler.config.num_train_timesteps))
        latents = torch.stack([self.draws(one)[2] for one in prompts]).to(model.device)
        with self.running(()):
            text, blank = self._conditions(prompts)
            for time in scheduler.timesteps:
                guided, free = (model.unet(latents, time, own).sample.float() for own in (text, blank.expand_as(text)))
                predicted = free + scale * (guided - free)
                latents = scheduler.step(predicted, time, latents, use_clipped_model_output=True).prev_sample
                progress(len(prompts))
        return model.decode(latents).cpu()

    def _conditions(self, examples: Sequence[Arrays]) -> tuple[Tensor, Tensor]:
        """Their embeddings, and those of no caption: of an empty one, or zeros where no encoder gives that shape."""
        model = self._model
        if "ids" in examples[0]:
            captions = [tuple(one["ids"].tolist()) for one in examples]
            places = {own: n for n, own in enumerate(dict.fromkeys([tuple(model.blank_caption), *captions]))}
            embedded = model.embed(list(places))
            return embedded[[places[own] for own in captions]], embedded[:1]
        text = _stacked(examples, "text_embeddings").to(model.device)
        blank = None if model.text_encoder is None else model.embed([model.blank_caption])
        return text, blank if blank is not None and blank.shape[1:] == text.shape[1:] else torch.zeros_like(text[:1])


def _stacked(examples: Sequence[Arrays], name: str) -> Tensor:
    return torch.from_numpy(np.stack([example[name] for example in examples]))
