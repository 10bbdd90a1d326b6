"""What rank 0 sends the workers so that they can set up the same run. All of it is JSON or safetensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from peft import PeftModel

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.models.devices import dtype_name
from longstraw.models.load.loading import load_tokenizer, without_progress_bars
from longstraw.models.load.opening import say_nothing
from longstraw.models.save.saving import save_base, save_whole
from longstraw.objectives.model_specs.base import find_model_spec
from longstraw.parallel.world import World
from longstraw.records.output import writing
from longstraw.specs.sizes import Sizes
from longstraw.state.tiers.storage import scratch_folder

_BYTES_AS_TEXT = "latin-1"  # it maps every byte to one character, so any file can travel in JSON


@dataclass(frozen=True)
class RunSpec:
    """All that rank 0 has decided by the time the run starts. Every rank builds its `RunContext` from this."""

    config: LongStrawConfig
    sizes: Sizes
    end_tokens: tuple[int, ...]
    tokenizer: Any
    kernels: Mapping[str, str]  # those that the run's earlier starts have used
    digests: Mapping[str, Any]  # of the run's id and identity, which a snapshot must share

    def as_message(self, world: World) -> dict[str, Any]:
        """Return the spec as JSON. It includes the tokenizer only if there are workers that must find stop strings."""
        sends_tokenizer = (self.config.stop_strings or self.config.agent) and world.world_group.size > 1
        return {
            "settings": explicit_settings(self.config),
            "sizes": asdict(self.sizes),
            "end_tokens": self.end_tokens,
            "kernels": self.kernels,
            "digests": self.digests,
            "tokenizer_files": _tokenizer_files(self.tokenizer) if sends_tokenizer else {},
        }

    @classmethod
    def from_message(cls, message: Mapping[str, Any]) -> Self:
        config = LongStrawConfig(**message["settings"])
        tokenizer = None
        if message["tokenizer_files"]:
            tokenizer = _tokenizer_from_files(message["tokenizer_files"], config.trust_remote_code)
        sizes, end_tokens = Sizes.from_json(message["sizes"]), tuple(message["end_tokens"])
        return cls(config, sizes, end_tokens, tokenizer, message["kernels"], message["digests"])


def explicit_settings(config: LongStrawConfig) -> dict[str, Any]:
    """Return the settings that were set, as JSON. The others take their defaults again on the worker."""
    return config.model_dump(mode="json", exclude_unset=True)


@contextmanager
def export_model(model: Any, config: LongStrawConfig) -> Iterator[dict[str, Any] | None]:
    """Save a model that exists only in this process to a temporary folder, for workers on this machine.

    Yields the argument for `import_model`, or None if `model` is None.
    """
    if model is None:
        yield None
        return
    if not config.objective_spec.model.from_transformers:
        raise UserError("Ranks that longstraw starts load a denoiser from its folder. Give it as a new model_name.")
    scratch = scratch_folder(config.offload_dir)
    with writing(scratch):
        scratch.mkdir(parents=True, exist_ok=True)
        temporary = TemporaryDirectory(prefix="longstraw-", dir=scratch)
    with temporary as folder:
        base = Path(folder) / "base"
        settings = {
            "objective": config.objective,
            "model_name": str(base),
            "dtype": dtype_name(model.dtype),
            "device": config.device,
        }
        with writing(scratch), without_progress_bars():
            if isinstance(model, PeftModel):
                settings["init_from"] = str(Path(folder) / "adapter")
                save_base(base, model)
                model.save_pretrained(settings["init_from"], save_embedding_layers=False)
            else:
                save_whole(base, model)
        trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        yield {"settings": settings, "trained": trained}


def import_model(exported: Mapping[str, Any]) -> Any:
    """Load the model that rank 0 has exported, with the same weights set to be trained."""
    config = LongStrawConfig(**exported["settings"])
    model, _ = find_model_spec(config, None).open(config, say_nothing)
    trained = set(exported["trained"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)
    return model


def _tokenizer_files(tokenizer: Any) -> dict[str, str]:
    with TemporaryDirectory(prefix="longstraw-") as folder:
        tokenizer.save_pretrained(folder)
        paths = [path for path in Path(folder).iterdir() if path.is_file()]
        return {path.name: path.read_bytes().decode(_BYTES_AS_TEXT) for path in paths}


def _tokenizer_from_files(files: Mapping[str, str], trust_remote_code: bool) -> Any:
    with TemporaryDirectory(prefix="longstraw-") as folder:
        for name, content in files.items():
            (Path(folder) / name).write_bytes(content.encode(_BYTES_AS_TEXT))
        return load_tokenizer(folder, trust_remote_code)
