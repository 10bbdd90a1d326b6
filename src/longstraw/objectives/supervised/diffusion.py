"""A text-conditioned denoiser's loss, as its scheduler defines it, and sampling with classifier-free guidance."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from longstraw.context import RunContext
from longstraw.data.supervised.arrays import Arrays, ArraySet
from longstraw.data.supervised.pictures import Pictures, caption_ids
from longstraw.errors import UserError
from longstraw.models.noncausal.denoiser import latent_shape
from longstraw.objectives.inputs import Inputs
from longstraw.objectives.supervised.batched import Batched
from longstraw.objectives.supervised.objective import SAMPLED_ROWS, ReadingContext
from longstraw.records.journal import RunJournal

IMAGES_PER_CAPTION = 4


class Draws(NamedTuple):
    """The random draws of one example at one step."""

    time: Tensor
    is_dropped: Tensor  # it is trained with no caption
    noise: Tensor
    vae_noise: Tensor


class Diffusion(Batched):
    unit = "images"
    samples_by_default = True

    def __init__(self, context: RunContext, inputs: Inputs | None = None, journal: RunJournal | None = None) -> None:
        super().__init__(context, inputs)
        self._model: Any = context.model
        self._shape = latent_shape(context.model.get_submodule("unet").config)

    @staticmethod
    def read(data: Any, setting: str, reading: ReadingContext) -> ArraySet:
        return Pictures(data, setting, reading.config, reading.tokenizer, reading.source.shapes, reading.progress)

    @property
    def trained_module(self) -> torch.nn.Module:
        return self._model.unet

    def count_terms(self, example: Arrays) -> int:
        return 1

    def draws(self, example: Arrays) -> Draws:
        generator = self.generator(example)
        time = torch.randint(self._model.scheduler.config.num_train_timesteps, (), generator=generator)
        dropout = self.config.condition_dropout if self.step else 0.0  # only training drops captions
        is_dropped = torch.rand((), generator=generator) < dropout
        noise, vae_noise = torch.randn(2, *self._shape, generator=generator)
        return Draws(time, is_dropped, noise, vae_noise)

    def batch_loss(self, examples: Sequence[Arrays]) -> Tensor:
        model = self._model
        scheduler = model.scheduler
        draws_by_kind = zip(*map(self.draws, examples), strict=True)
        times, is_dropped, noise, vae_noise = [torch.stack(draws).to(model.device) for draws in draws_by_kind]
        if "pixels" in examples[0]:
            clean = model.encode(_stacked(examples, "pixels"), vae_noise).to(model.device)
        else:
            clean = _stacked(examples, "latents").to(model.device)
        text, blank = self._conditions(examples)
        noisy = scheduler.add_noise(clean, noise, times)
        predicted = model.unet(noisy, times, torch.where(is_dropped[:, None, None], blank, text)).sample
        targets = {"epsilon": noise, "sample": clean, "v_prediction": scheduler.get_velocity(clean, noise, times)}
        return (predicted.float() - targets[scheduler.config.prediction_type]).square().flatten(1).mean(1).sum()

    def sample_prompts(self, examples: ArraySet) -> list[Arrays]:
        given = [{"ids": caption_ids(self._model.tokenizer, text)} for text in self.config.sample_prompts or ()]
        if any(len(example["ids"]) > (self.config.max_context_length or 0) for example in given):
            raise UserError("One of sample_prompts is longer than max_context_length. Shorten it.")
        return given or list(islice(examples, SAMPLED_ROWS))

    @torch.no_grad()
    def sample(self, prompts: Sequence[Arrays]) -> Tensor:
        """Return `[prompts, images, channels, height, width]` in bytes, from the same noise each time."""
        self.step = 0
        size = self.context.sizes.replay_batch_size
        rows: list[Arrays] = []
        for prompt in prompts:
            for _ in range(IMAGES_PER_CAPTION):
                rows.append({**prompt, "index": np.array([len(rows)])})
        with self.context.monitor.phase("sample", len(rows) * self.config.num_inference_steps, "steps") as progress:
            images = [self._denoised(rows[start : start + size], progress) for start in range(0, len(rows), size)]
        return torch.cat(images).unflatten(0, (len(prompts), -1))

    def sample_lines(self, prompts: Sequence[Arrays], samples: Tensor) -> list[dict[str, Any]]:
        """Return one grid, with a row for each prompt. Of latents with no VAE, it shows the first three channels."""
        grid = samples.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        image = Image.fromarray((grid[..., :3] if grid.size(-1) >= 3 else grid[..., 0]).numpy())
        return [{"prompt": "\n".join(map(self._caption, prompts)), "image": image}]

    def _caption(self, prompt: Arrays) -> str:
        if "ids" in prompt:
            return self._model.tokenizer.decode(prompt["ids"].tolist(), skip_special_tokens=True)
        return f"the embeddings of row {prompt['index'][0]}"

    def _denoised(self, prompts: Sequence[Arrays], progress: Any) -> Tensor:
        from diffusers import DDIMScheduler

        model = self._model
        # Guidance pushes pixels out of their range. Latents have none.
        clips = model.scheduler.config.clip_sample or (model.vae is None and self._shape[0] in (1, 3))
        scheduler = DDIMScheduler.from_config(model.scheduler.config, clip_sample=clips, timestep_spacing="trailing")
        scheduler.set_timesteps(min(self.config.num_inference_steps, scheduler.config.num_train_timesteps))
        latents = torch.stack([self.draws(example).noise for example in prompts]).to(model.device)
        with self.forward_mode(()):
            text, blank = self._conditions(prompts)
            for time in scheduler.timesteps:
                conditional = model.unet(latents, time, text).sample.float()
                unconditional = model.unet(latents, time, blank.expand_as(text)).sample.float()
                predicted = unconditional + self.config.guidance_scale * (conditional - unconditional)
                latents = scheduler.step(predicted, time, latents, use_clipped_model_output=True).prev_sample
                progress(len(prompts))
        return model.decode(latents).cpu()

    def _conditions(self, examples: Sequence[Arrays]) -> tuple[Tensor, Tensor]:
        """Return the captions' embeddings, and those of an empty caption, or zeros if no encoder gives that shape."""
        model = self._model
        if "ids" in examples[0]:
            captions = [tuple(example["ids"].tolist()) for example in examples]
            distinct = list(dict.fromkeys([tuple(model.blank_caption), *captions]))
            embedded = model.embed(distinct)
            return embedded[[distinct.index(caption) for caption in captions]], embedded[:1]
        text = _stacked(examples, "text_embeddings").to(model.device)
        if model.text_encoder is not None:
            blank = model.embed([model.blank_caption])
            if blank.shape[1:] == text.shape[1:]:
                return text, blank
        return text, torch.zeros_like(text[:1])


def _stacked(examples: Sequence[Arrays], name: str) -> Tensor:
    return torch.from_numpy(np.stack([example[name] for example in examples]))
