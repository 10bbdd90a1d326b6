"""One class for each tracker. None is given the command line or the environment, which may hold secrets."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from longstraw.config.settings import LongStrawConfig

SAMPLE_COLUMNS = ("row", "reward", "advantage", "completion")

Samples = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Tracked:
    config: LongStrawConfig
    id: str  # the same through every restart
    first_step: int  # that this process will report

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir or "")

    @property
    def name(self) -> str:
        return self.config.name or self.folder.name

    def project(self, *variables: str) -> str:
        return self.config.project or next(filter(None, map(os.environ.get, variables)), "longstraw")


class Client(Protocol):
    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None: ...

    def close(self, exit_code: int) -> None: ...


class TensorBoard:
    def __init__(self, run: Tracked) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(run.folder / "tensorboard", purge_step=run.first_step)

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        if samples:  # it shows Markdown, in which indented lines stay text
            lines = re.split(r"\r\n?|\n", "\n\n".join(map(_as_text, samples)))
            self._writer.add_text("samples", "\n".join(f"    {line}" for line in lines), step)
        self._writer.flush()

    def close(self, exit_code: int) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, run: Tracked) -> None:
        if run.config.report_offline:  # or it reports its own errors, and keeps tables in the home folder
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            os.environ.setdefault("WANDB_DATA_DIR", str(run.folder / "wandb"))
        import wandb

        quiet = {"console": "off", "x_disable_meta": True, "x_disable_machine_info": True, "disable_git": True}
        self._table = wandb.Table
        self._run = wandb.init(
            project=run.project("WANDB_PROJECT"),
            name=run.name,
            notes=run.config.description,
            id=run.id,
            resume="allow",
            reinit="create_new",
            mode="offline" if run.config.report_offline else None,
            dir=str(run.folder),
            settings=wandb.Settings(**quiet, save_code=False, login_timeout=15, finish_timeout=45),
        )
        if self._run.disabled:
            raise RuntimeError("it is disabled, or nobody has logged in")
        self._run.config.update(run.config.model_dump(mode="json"), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")  # its own count could not go back on a restart

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        rows = [[step, *(sample[column] for column in SAMPLE_COLUMNS)] for sample in samples]
        table = {"samples": self._table(["step", *SAMPLE_COLUMNS], rows)} if rows else {}
        self._run.log({**numbers, **table, "step": step})

    def close(self, exit_code: int) -> None:
        self._run.finish(exit_code)


class SwanLab:
    def __init__(self, run: Tracked) -> None:
        import swanlab

        quiet = {"terminal": {"proxy_type": "none"}, "probe": {"runtime": False, "git": False}}
        self._text = swanlab.Text
        self._run = swanlab.init(
            project=run.project("SWANLAB_PROJ_NAME", "SWANLAB_PROJECT_NAME"),
            name=run.name[:512],
            description=run.config.description and run.config.description[:1024],
            id=run.id,
            resume="allow",
            mode="offline" if run.config.report_offline else None,
            log_dir=str(run.folder / "swanlog"),
            config=run.config.model_dump(mode="json"),
            settings=swanlab.Settings(**quiet, interactive=False),
        )

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        texts = {"samples": [self._text(_as_text(sample)) for sample in samples]} if samples else {}
        self._run.log({**numbers, **texts}, step=step)

    def close(self, exit_code: int) -> None:
        state = "success" if not exit_code else "aborted" if exit_code > 128 else "crashed"
        self._run.finish(state, f"exit code {exit_code}" if state == "crashed" else None)


# Each name is that of the package too, and of the extra that installs it.
CLIENTS: dict[str, Callable[[Tracked], Client]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "swanlab": SwanLab,
}
PROJECT_NAMES = {"wandb": r"[^/\\#?%:]{1,128}", "swanlab": r"[0-9a-zA-Z_+.-]{1,100}"}  # that they accept


def _as_text(sample: Mapping[str, Any]) -> str:
    return f"row {sample['row']}, reward {sample['reward']}:\n{sample['completion']}"
