"""A diffusers folder or config: what is known before its weights load, and loading them."""

import inspect
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding
from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING

from longstraw.config.runs import read_json
from longstraw.config.settings import LongStrawConfig
from longstraw.data.supervised.pictures import Shapes
from longstraw.errors import UnsupportedModelError, UserError
from longstraw.models.load.loading import explained, load_config, load_tokenizer, load_weights
from longstraw.models.load.locating import PIPELINE_INDEX, locate, pinned
from longstraw.models.load.opening import Say, require_undamaged
from longstraw.models.load.overrides import require_fields, seeded
from longstraw.models.noncausal.denoiser import SCHEDULER, Denoiser, DenoiserSaver, latent_shape

_UNET = "UNet2DConditionModel"
_OTHER_CONDITIONS = ("addition_embed_type", "class_embed_type", "num_class_embeds", "time_cond_proj_dim")
_USUAL_CAPTION_TOKENS = 77
# With no scheduler given. Under a linear schedule and epsilon, a small model is slow to learn an image's mean colour.
_USUAL_SCHEDULER = {
    "num_train_timesteps": 1000,
    "beta_schedule": "squaredcos_cap_v2",
    "prediction_type": "v_prediction",
    "clip_sample": False,
}
_USUAL_INDEX = {"_class_name": "StableDiffusionPipeline", "safety_checker": [], "feature_extractor": []}
_LOCAL = {"local_files_only": True, "torch_dtype": torch.float32}


@dataclass(frozen=True)
class DenoiserSource:
    name: str | None
    folder: Path | None  # of the pipeline
    unet: dict[str, Any]  # its config, as are the next two
    vae: dict[str, Any] | None
    scheduler: dict[str, Any]
    unet_folder: Path | None  # none for random weights
    encoder_name: str | None
    tokenizer: Any  # whose length is that of the captions
    adapter: None = None  # any is merged as it is saved

    @classmethod
    def find(cls, config: LongStrawConfig, model: Any) -> Self:
        """`model` is what an earlier run of this trainer left, or None."""
        if not find_spec("diffusers"):
            raise UserError("The objective diffusion needs diffusers. Install longstraw[diffusion].")
        if not isinstance(model, Denoiser | None):
            raise UnsupportedModelError("diffusion loads its own model. Save this one, and give it as model_name.")
        name = config.model_name and pinned(config.model_name)
        folder = Path(name) if name and (Path(name) / PIPELINE_INDEX).is_file() else None
        file = _unet_config(name, folder, config)
        unet = _checked((read_json(file) if file else {"_class_name": _UNET}), config, name)
        encoder = config.text_encoder_name and locate(config.text_encoder_name, "text_encoder_name")
        tokenizer_name = encoder or _part(folder, "tokenizer")
        encoder = encoder or _part(folder, "text_encoder")
        tokenizer = _tokenizer(tokenizer_name or encoder, encoder, unet, config) if encoder else None
        vae = _part(folder, "vae")
        unet_folder = file.parent if file and config.init != "random" else None
        scheduler = _scheduler(_part(folder, "scheduler"), config)
        return cls(name, folder, unet, _vae(vae) if vae else None, scheduler, unet_folder, encoder, tokenizer)

    @property
    def facts(self) -> dict[str, Any]:
        parts = {"unet": self.unet, "vae": self.vae or {}, "scheduler": self.scheduler}
        return {name: {key: own for key, own in part.items() if key[0] != "_"} for name, part in parts.items()}

    @property
    def shapes(self) -> Shapes:
        channels, height, width = latent_shape(self.unet)
        factor = 2 ** (len(self.vae["block_out_channels"]) - 1) if self.vae else 1
        pixels = (self.vae["in_channels"] if self.vae else channels, height * factor, width * factor)
        return Shapes((channels, height, width), pixels, _text_width(self.unet))

    @property
    def saver(self) -> DenoiserSaver:
        return DenoiserSaver()

    @property
    def description(self) -> dict[str, str]:
        shape, kind = " x ".join(map(str, self.shapes.latents)), "latents" if self.vae else "pixels or stored latents"
        return {
            "model_name": f"{self.name or 'none'} ({_UNET}, on {shape} {kind})",
            "text_encoder_name": f"{self.encoder_name}, frozen" if self.encoder_name else "none",
            "prediction_type": f"{self.scheduler['prediction_type']}, on a {self.scheduler['beta_schedule']} schedule",
        }

    def settled(self, config: LongStrawConfig) -> LongStrawConfig:
        found = {
            "model_name": self.name,
            "text_encoder_name": config.text_encoder_name and self.encoder_name,
            "max_context_length": self.tokenizer.model_max_length if self.tokenizer else config.max_context_length,
            "prediction_type": self.scheduler["prediction_type"],
        }
        return config.updated(found)

    def load_tokenizer(self, config: LongStrawConfig) -> Any:
        return self.tokenizer

    def open(self, config: LongStrawConfig, device: torch.device, say: Say) -> Denoiser:
        import diffusers
        from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel

        unet = seeded(lambda: UNet2DConditionModel.from_config(self.unet), config)
        if self.unet_folder:
            require_undamaged(self.unet_folder.parent)
            with explained(f"Cannot load the weights of {self.unet_folder}. For random ones, set init to random"):
                unet.load_state_dict(UNet2DConditionModel.from_pretrained(self.unet_folder, **_LOCAL).state_dict())
        with explained(f"Cannot load the VAE of {self.folder}"):
            vae = AutoencoderKL.from_pretrained(_part(self.folder, "vae"), **_LOCAL) if self.vae else None
        encoder = _open_encoder(self.encoder_name, config) if self.encoder_name else None
        index = read_json(self.folder / PIPELINE_INDEX) if self.folder else _USUAL_INDEX
        # Whichever scheduler a pipeline samples with, it was trained with DDPM's noise on the same betas.
        kind = getattr(diffusers, self.scheduler["_class_name"], DDPMScheduler)
        scheduler = DDPMScheduler.from_config({"clip_sample": False, **_defaults(kind), **self.scheduler})
        files = {PIPELINE_INDEX: index, SCHEDULER: self.scheduler}
        return Denoiser(unet, scheduler, vae, encoder, self.tokenizer, files).to(device)

    def adapted(self, model: Denoiser, config: LongStrawConfig, say: Say) -> tuple[Denoiser, dict[str, Any]]:
        alpha = config.lora_alpha or 2 * config.lora_rank
        if config.lora_rank and not hasattr(model.unet, "peft_config"):
            targets = [name for name, part in model.unet.named_modules() if isinstance(part, nn.Linear)]
            inject_adapter_in_model(
                LoraConfig(r=config.lora_rank, lora_alpha=alpha, target_modules=targets), model.unet
            )
        return model, {"lora_alpha": alpha} if config.lora_rank else {}

    def probe(self, model: Denoiser) -> Tensor:
        """Its output for a fixed input."""
        shapes, generator = self.shapes, torch.Generator().manual_seed(0)
        latents, text = (torch.randn(1, *own, generator=generator) for own in (shapes.latents, (4, shapes.text_width)))
        return model.eval().unet(latents, 1, text).sample


def _part(folder: Path | None, name: str) -> str | None:
    return str(folder / name) if folder and (folder / name).is_dir() else None


def _unet_config(name: str | None, folder: Path | None, config: LongStrawConfig) -> Path | None:
    if name is None:
        if config.init != "random" or not config.config_overrides:
            raise UserError("model_name is not set. Give a diffusers folder, or init random with config_overrides.")
        return None
    path = Path(name)
    file = path / "unet" / "config.json" if folder else path if path.is_file() else path / "config.json"
    if not (path.is_absolute() and file.suffix == ".json" and file.is_file()):
        raise UnsupportedModelError(
            f"diffusion needs a local diffusers folder with a unet, or a {_UNET}'s config, and {name} is neither."
        )
    return file


def _checked(own: dict[str, Any], config: LongStrawConfig, name: str | None) -> dict[str, Any]:
    """With every field."""
    from diffusers import UNet2DConditionModel

    if own.get("_class_name") != _UNET:
        kind = own.get("_class_name") or own.get("model_type")
        raise UnsupportedModelError(f"diffusion needs a {_UNET}, and {name} is a {kind} model.")
    defaults = _defaults(UNet2DConditionModel)
    require_fields(config.config_overrides or {}, defaults, _UNET)
    unet = {**defaults, **own, **(config.config_overrides or {})}
    if other := next((field for field in _OTHER_CONDITIONS if unet[field]), None):
        raise UnsupportedModelError(f"This denoiser has {other}, and only a text's embeddings are given to one.")
    if unet["in_channels"] != unet["out_channels"]:
        raise UnsupportedModelError("This denoiser's in_channels and out_channels differ, as for inpainting.")
    if not unet["sample_size"]:
        raise UserError("This denoiser's config has no sample_size. Give one in config_overrides.")
    return unet


def _defaults(kind: Any) -> dict[str, Any]:
    fields = inspect.signature(kind.__init__).parameters
    return {name: field.default for name, field in fields.items() if name != "self"}


def _text_width(unet: dict[str, Any]) -> int:
    width = unet["encoder_hid_dim"] or unet["cross_attention_dim"]
    return width if isinstance(width, int) else width[0]


def _vae(folder: str) -> dict[str, Any]:
    own = read_json(Path(folder) / "config.json")
    if own.get("_class_name") != "AutoencoderKL":
        raise UnsupportedModelError(f"{folder} is a {own.get('_class_name')}, and only AutoencoderKL is implemented.")
    return own


def _scheduler(folder: str | None, config: LongStrawConfig) -> dict[str, Any]:
    own = read_json(Path(folder) / "scheduler_config.json") if folder else _USUAL_SCHEDULER
    if "beta_schedule" not in own:
        raise UnsupportedModelError(f"{folder} is a {own.get('_class_name')}, which has no schedule of betas.")
    chosen = {"prediction_type": config.prediction_type} if config.prediction_type else {}
    return {"_class_name": "DDPMScheduler", "prediction_type": "epsilon", **own, **chosen}


def _tokenizer(name: str, encoder: str, unet: dict[str, Any], config: LongStrawConfig) -> Any:
    own = load_config(encoder, config.trust_remote_code).get_text_config()
    if own.hidden_size != _text_width(unet):
        raise UserError(
            f"The text encoder {encoder} has the width {own.hidden_size}, and the denoiser takes {_text_width(unet)}. "
            "With init random, set cross_attention_dim in config_overrides."
        )
    tokenizer = load_tokenizer(name, config.trust_remote_code)
    usual = min(tokenizer.model_max_length, 512) if name != encoder else _USUAL_CAPTION_TOKENS
    most = getattr(own, "max_position_embeddings", None) or config.max_context_length or usual
    tokenizer.model_max_length = config.max_context_length or min(usual, most)
    if tokenizer.model_max_length > most:
        raise UserError(f"max_context_length is {tokenizer.model_max_length:,}, but {encoder} has {most:,} positions.")
    return tokenizer


def _open_encoder(name: str, config: LongStrawConfig) -> Any:
    own = load_config(name, config.trust_remote_code).get_text_config()
    if not own.model_type.startswith("clip"):  # Stable Diffusion's pipeline reads this field
        own.use_attention_mask = True
    kind = AutoModelForTextEncoding if type(own) in MODEL_FOR_TEXT_ENCODING_MAPPING else AutoModel
    loaded = seeded(lambda: load_weights(name, own, torch.device("cpu"), torch.float32, {}, kind), config)
    if any("pooler" not in weight for weight in loaded.missing):
        raise UserError(f"The text encoder {name} lacks some of its weights: {loaded}.")
    return loaded.model
