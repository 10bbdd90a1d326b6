"""The model card of an export. It names no local path, and quotes none of the data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from longstraw import __version__
from longstraw.config.runs import read_run_settings
from longstraw.config.uses import objectives_using
from longstraw.models.load.locating import is_adapter
from longstraw.records.lines import read_lines

_SHOWN_SETTINGS = """
    objective loss_type beta gradient learning_rate lr_scheduler_type prompts_per_step num_generations lora_rank
    quantization max_context_length dtype seed
""".split()


def write_card(
    folder: Path, run: Path | None, step: int | None, tags: Sequence[str] = (), datasets: Sequence[str] = ()
) -> None:
    """Write `README.md` for the model in `folder`, which is that of `run` after `step`, as far as those are known."""
    settings = read_run_settings(run) if run else {}
    objective = settings.get("objective")
    base = settings.get("model_name")
    if not base or Path(base).is_absolute() or Path(base).exists() or settings.get("init") == "random":
        base = None
    library = "peft" if is_adapter(folder) else "transformers" if (folder / "config.json").exists() else "diffusers"
    metadata = ModelCardData(
        base_model=base,
        library_name=library,
        tags=list(dict.fromkeys(filter(None, ["longstraw", objective, *tags]))),
        datasets=list(datasets) or None,
    )
    kind = "An adapter" if library == "peft" else "A model"
    origin = f" from `{base}`" if base else ""
    length = f" for {step:,} steps" if step else ""
    paragraphs = [f"# {kind} from longstraw"]
    if run and objective:
        paragraphs.append(f"It was trained{origin}{length} with longstraw {__version__}, and loads with `{library}`.")
        shown = [
            name for name in _SHOWN_SETTINGS if settings.get(name) is not None and objective in objectives_using(name)
        ]
        paragraphs += ["## Training", _table(("Setting", "Value"), [(f"`{name}`", settings[name]) for name in shown])]
        if scores := _scores(run, step):
            paragraphs += ["## Held-out scores", _table(("Set", "Rows", "Measure", "Before", "After"), scores)]
    else:
        paragraphs.append(f"It was exported with longstraw {__version__}, and loads with `{library}`.")
    text = "\n\n".join(paragraphs)
    ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{text}\n").save(folder / "README.md")


def _scores(run: Path, step: int | None) -> list[tuple[Any, ...]]:
    lines = list(read_lines(run / "evals.jsonl"))
    before = {line["data"]: line for line in lines if line["step"] == 0}
    rows = []
    for number, after in enumerate((line for line in lines if line["step"] == step), start=1):
        measure = "loss" if "loss" in after else "reward"
        values = before.get(after["data"], {}).get(measure), after[measure]
        rows.append((number, after["examples"], measure, *("" if each is None else f"{each:.3f}" for each in values)))
    return rows


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
