"""Locating and loading a denoiser, from a diffusers folder or a UNet's config."""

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
from longstraw.models.load.locating import PIPELINE_INDEX, locate, locate_model
from longstraw.models.load.opening import Say, require_undamaged
from longstraw.models.load.overrides import build_seeded, require_fields
from longstraw.models.load.prepare import new_adapter_alpha
from longstraw.models.noncausal.denoiser import SCHEDULER, Denoiser, DenoiserSaver, latent_shape

_UNET = "UNet2DConditionModel"
_OTHER_CONDITIONS = ("addition_embed_type", "class_embed_type", "num_class_embeds", "time_cond_proj_dim")
_USUAL_CAPTION_TOKENS = 77
# This is used if no scheduler is given. Under a linear schedule and epsilon, a small model is slow to learn an image's
# mean colour.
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
    """Where a denoiser's parts come from, and all that is known of them before their weights load."""

    name: str | None
    folder: Path | None  # the pipeline's folder
    unet: dict[str, Any]  # its config, as are the next two
    vae: dict[str, Any] | None
    scheduler: dict[str, Any]
    unet_folder: Path | None  # None for random weights
    encoder_name: str | None
    tokenizer: Any  # its `model_max_length` is the length of the captions
    adapter: None = None  # there is none to load, since an adapter is merged as it is saved

    @classmethod
    def find(cls, config: LongStrawConfig, model: Any) -> Self:
        """Locate and describe the denoiser. `model` is what an earlier run of this trainer left, or None."""
        if not find_spec("diffusers"):
            raise UserError("The objective diffusion needs diffusers. Install longstraw[diffusion].")
        if not isinstance(model, Denoiser | None):
            raise UnsupportedModelError("diffusion loads its own model. Save this one, and give it as model_name.")
        name = config.model_name and locate_model(config.model_name)
        folder = Path(name) if name and (Path(name) / PIPELINE_INDEX).is_file() else None
        unet_file = _find_unet_config(name, folder, config)
        stored_unet = read_json(unet_file) if unet_file else {"_class_name": _UNET}
        unet = _complete_unet_config(stored_unet, config, name)
        unet_folder = unet_file.parent if unet_file and config.init != "random" else None

        named_encoder = config.text_encoder_name and locate(config.text_encoder_name, "text_encoder_name")
        encoder = named_encoder or _subfolder(folder, "text_encoder")
        tokenizer = None
        if encoder:
            tokenizer_name = named_encoder or _subfolder(folder, "tokenizer") or encoder
            tokenizer = _load_caption_tokenizer(tokenizer_name, encoder, unet, config)

        scheduler = _read_scheduler_config(_subfolder(folder, "scheduler"), config)
        vae_folder = _subfolder(folder, "vae")
        vae = _read_vae_config(vae_folder) if vae_folder else None
        return cls(name, folder, unet, vae, scheduler, unet_folder, encoder, tokenizer)

    @property
    def facts(self) -> dict[str, Any]:
        """The fields of each part's config, except those that diffusers adds about itself."""
        facts = {}
        for name, fields in {"unet": self.unet, "vae": self.vae or {}, "scheduler": self.scheduler}.items():
            facts[name] = {key: value for key, value in fields.items() if not key.startswith("_")}
        return facts

    @property
    def shapes(self) -> Shapes:
        """The shapes of one image's latents and pixels, and the width of its caption's embeddings."""
        latents = pixels = latent_shape(self.unet)
        if self.vae:
            _, height, width = latents
            factor = 2 ** (len(self.vae["block_out_channels"]) - 1)
            pixels = (self.vae["in_channels"], height * factor, width * factor)
        return Shapes(latents, pixels, _text_width(self.unet))

    @property
    def saver(self) -> DenoiserSaver:
        return DenoiserSaver()

    @property
    def description(self) -> dict[str, str]:
        """The lines about the model that are printed before a run, by their labels."""
        shape = " x ".join(map(str, self.shapes.latents))
        kind = "latents" if self.vae else "pixels or stored latents"
        return {
            "model_name": f"{self.name or 'none'} ({_UNET}, on {shape} {kind})",
            "text_encoder_name": f"{self.encoder_name}, frozen" if self.encoder_name else "none",
            "prediction_type": f"{self.scheduler['prediction_type']}, on a {self.scheduler['beta_schedule']} schedule",
        }

    def settled(self, config: LongStrawConfig) -> LongStrawConfig:
        """Return `config` with the names resolved, and with the settings that this model decides."""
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
        """Load all parts in fp32. The UNet's weights are random if it has no folder."""
        import diffusers
        from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel

        unet = build_seeded(lambda: UNet2DConditionModel.from_config(self.unet), config)
        if self.unet_folder:
            require_undamaged(self.unet_folder.parent)
            with explained(f"Cannot load the weights of {self.unet_folder}. For random ones, set init to random"):
                unet.load_state_dict(UNet2DConditionModel.from_pretrained(self.unet_folder, **_LOCAL).state_dict())
        with explained(f"Cannot load the VAE of {self.folder}"):
            vae = AutoencoderKL.from_pretrained(_subfolder(self.folder, "vae"), **_LOCAL) if self.vae else None
        encoder = _open_encoder(self.encoder_name, config) if self.encoder_name else None
        index = read_json(self.folder / PIPELINE_INDEX) if self.folder else _USUAL_INDEX
        # Whichever scheduler a pipeline samples with, it was trained with DDPM's noise on the same betas.
        sampler_class = getattr(diffusers, self.scheduler["_class_name"], DDPMScheduler)
        scheduler = DDPMScheduler.from_config({"clip_sample": False, **_defaults(sampler_class), **self.scheduler})
        files = {PIPELINE_INDEX: index, SCHEDULER: self.scheduler}
        return Denoiser(unet, scheduler, vae, encoder, self.tokenizer, files).to(device)

    def adapted(self, model: Denoiser, config: LongStrawConfig, say: Say) -> tuple[Denoiser, dict[str, Any]]:
        """Return the model ready to train, and the settings that its adapter decides."""
        if not config.lora_rank:
            return model, {}
        alpha = new_adapter_alpha(config)
        if not hasattr(model.unet, "peft_config"):
            targets = [name for name, part in model.unet.named_modules() if isinstance(part, nn.Linear)]
            lora = LoraConfig(r=config.lora_rank, lora_alpha=alpha, target_modules=targets)
            inject_adapter_in_model(lora, model.unet)
        return model, {"lora_alpha": alpha}

    def probe(self, model: Denoiser) -> Tensor:
        """Return the model's output for a fixed input."""
        generator = torch.Generator().manual_seed(0)
        latents = torch.randn(1, *self.shapes.latents, generator=generator)
        text = torch.randn(1, 4, self.shapes.text_width, generator=generator)
        return model.eval().unet(latents, 1, text).sample


def _subfolder(folder: Path | None, name: str) -> str | None:
    return str(folder / name) if folder and (folder / name).is_dir() else None


def _find_unet_config(name: str | None, pipeline: Path | None, config: LongStrawConfig) -> Path | None:
    """Return the UNet's config file, or None if `config_overrides` alone describes it."""
    if name is None:
        if config.init != "random" or not config.config_overrides:
            raise UserError("model_name is not set. Give a diffusers folder, or init random with config_overrides.")
        return None
    path = Path(name)
    if pipeline:
        file = path / "unet" / "config.json"
    elif path.is_file():
        file = path
    else:
        file = path / "config.json"
    if not (path.is_absolute() and file.suffix == ".json" and file.is_file()):
        raise UnsupportedModelError(
            f"diffusion needs a local diffusers folder with a unet, or a {_UNET}'s config, and {name} is neither."
        )
    return file


def _complete_unet_config(stored: dict[str, Any], config: LongStrawConfig, name: str | None) -> dict[str, Any]:
    """Return the UNet's config with its defaults and overrides, unless it is of a kind that is not implemented."""
    from diffusers import UNet2DConditionModel

    if stored.get("_class_name") != _UNET:
        kind = stored.get("_class_name") or stored.get("model_type")
        raise UnsupportedModelError(f"diffusion needs a {_UNET}, and {name} is a {kind} model.")
    defaults = _defaults(UNet2DConditionModel)
    overrides = config.config_overrides or {}
    require_fields(overrides, defaults, _UNET)
    unet = {**defaults, **stored, **overrides}
    for field in _OTHER_CONDITIONS:
        if unet[field]:
            raise UnsupportedModelError(f"This denoiser has {field}, and only a text's embeddings are given to one.")
    if unet["in_channels"] != unet["out_channels"]:
        raise UnsupportedModelError("This denoiser's in_channels and out_channels differ, as for inpainting.")
    if not unet["sample_size"]:
        raise UserError("This denoiser's config has no sample_size. Give one in config_overrides.")
    return unet


def _defaults(diffusers_class: Any) -> dict[str, Any]:
    """Return the default of each field of the class's config."""
    fields = inspect.signature(diffusers_class.__init__).parameters
    return {name: field.default for name, field in fields.items() if name != "self"}


def _text_width(unet: dict[str, Any]) -> int:
    width = unet["encoder_hid_dim"] or unet["cross_attention_dim"]
    return width if isinstance(width, int) else width[0]


def _read_vae_config(folder: str) -> dict[str, Any]:
    vae = read_json(Path(folder) / "config.json")
    if vae.get("_class_name") != "AutoencoderKL":
        raise UnsupportedModelError(f"{folder} is a {vae.get('_class_name')}, and only AutoencoderKL is implemented.")
    return vae


def _read_scheduler_config(folder: str | None, config: LongStrawConfig) -> dict[str, Any]:
    stored = read_json(Path(folder) / "scheduler_config.json") if folder else _USUAL_SCHEDULER
    if "beta_schedule" not in stored:
        raise UnsupportedModelError(f"{folder} is a {stored.get('_class_name')}, which has no schedule of betas.")
    scheduler = {"_class_name": "DDPMScheduler", "prediction_type": "epsilon", **stored}
    if config.prediction_type:
        scheduler["prediction_type"] = config.prediction_type
    return scheduler


def _load_caption_tokenizer(name: str, encoder: str, unet: dict[str, Any], config: LongStrawConfig) -> Any:
    """Load the tokenizer of that name, and set its length to that of the captions."""
    encoder_config = load_config(encoder, config.trust_remote_code).get_text_config()
    if encoder_config.hidden_size != _text_width(unet):
        raise UserError(
            f"The text encoder {encoder} has the width {encoder_config.hidden_size}, and the denoiser takes "
            f"{_text_width(unet)}. With init random, set cross_attention_dim in config_overrides."
        )
    tokenizer = load_tokenizer(name, config.trust_remote_code)
    is_from_pipeline = name != encoder
    usual = min(tokenizer.model_max_length, 512) if is_from_pipeline else _USUAL_CAPTION_TOKENS
    most = getattr(encoder_config, "max_position_embeddings", None) or config.max_context_length or usual
    tokenizer.model_max_length = config.max_context_length or min(usual, most)
    if tokenizer.model_max_length > most:
        raise UserError(f"max_context_length is {tokenizer.model_max_length:,}, but {encoder} has {most:,} positions.")
    return tokenizer


def _open_encoder(name: str, config: LongStrawConfig) -> Any:
    encoder_config = load_config(name, config.trust_remote_code).get_text_config()
    if not encoder_config.model_type.startswith("clip"):  # Stable Diffusion's pipeline reads this field
        encoder_config.use_attention_mask = True
    kind = AutoModelForTextEncoding if type(encoder_config) in MODEL_FOR_TEXT_ENCODING_MAPPING else AutoModel
    host = torch.device("cpu")
    loaded = build_seeded(lambda: load_weights(name, encoder_config, host, torch.float32, {}, kind), config)
    if any("pooler" not in weight for weight in loaded.missing):
        raise UserError(f"The text encoder {name} lacks some of its weights: {loaded}.")
    return loaded.model
