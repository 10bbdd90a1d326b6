"""What the leader gives the other ranks so that they can build the same run. All is JSON or safetensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peft import PeftModel

from longstraw.config.settings import LongStrawConfig
from longstraw.context import RunContext
from longstraw.errors import UserError
from longstraw.models.devices import dtype_name
from longstraw.models.load.loading import load_tokenizer, without_progress_bars
from longstraw.models.load.opening import say_nothing
from longstraw.models.save.saving import save_base, save_whole
from longstraw.monitor.interface import Monitor
from longstraw.objectives.model_specs.base import find_model_spec
from longstraw.parallel.world import World
from longstraw.records.output import writing
from longstraw.specs.placement import TierBudget
from longstraw.specs.sizes import Sizes
from longstraw.state.tiers.storage import scratch_folder


def given_settings(config: LongStrawConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True)


@contextmanager
def export_model(model: Any, config: LongStrawConfig) -> Iterator[dict[str, Any] | None]:
    """A model that exists only in this process, for ranks on this machine."""
    if model is None:
        yield None
        return
    if not config.objective_spec.model.from_transformers:
        raise UserError("Ranks that longstraw starts load a denoiser from its folder. Give it as a new model_name.")
    with writing(scratch := scratch_folder(config.offload_dir)):
        scratch.mkdir(parents=True, exist_ok=True)
        temporary = TemporaryDirectory(prefix="longstraw-", dir=scratch)
    with temporary as folder:
        settings = {"model_name": f"{folder}/base", "dtype": dtype_name(model.dtype), "device": config.device}
        settings["objective"] = config.objective
        with writing(scratch), without_progress_bars():
            (save_base if isinstance(model, PeftModel) else save_whole)(Path(settings["model_name"]), model)
            if isinstance(model, PeftModel):
                model.save_pretrained(
                    settings.setdefault("init_from", f"{folder}/adapter"), save_embedding_layers=False
                )
        yield {"settings": settings, "trained": [name for name, p in model.named_parameters() if p.requires_grad]}


def import_model(loan: dict[str, Any]) -> Any:
    config, trained = LongStrawConfig(**loan["settings"]), set(loan["trained"])
    model, _ = find_model_spec(config, None).open(config, say_nothing)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name in trained)
    return model


def context_record(context: RunContext) -> dict[str, Any]:
    """Other ranks need the tokenizer only to find stop strings."""
    files = {}
    if context.config.stop_strings and context.world.world_group.size > 1:
        with TemporaryDirectory(prefix="longstraw-") as folder:
            context.tokenizer.save_pretrained(folder)
            files = {p.name: p.read_bytes().decode("latin-1") for p in Path(folder).iterdir() if p.is_file()}
    return {
        "settings": given_settings(context.config),
        "sizes": asdict(context.sizes),
        "ends": context.ends,
        "tokenizer": files,
    }


def context_from_record(record: dict[str, Any], model: Any, monitor: Monitor, world: World) -> RunContext:
    config, tokenizer = LongStrawConfig(**record["settings"]), None
    if record["tokenizer"]:
        with TemporaryDirectory(prefix="longstraw-") as folder:
            for name, content in record["tokenizer"].items():
                (Path(folder) / name).write_bytes(content.encode("latin-1"))
            tokenizer = load_tokenizer(folder, config.trust_remote_code)
    rooms = {name: TierBudget(**record["sizes"][name]) for name in ("tier_budget", "reference_tier_budget")}
    return RunContext(model, tokenizer, config, monitor, Sizes(**record["sizes"] | rooms), world, tuple(record["ends"]))
