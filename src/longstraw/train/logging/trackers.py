"""One client class for each tracker. None sends the command line or the environment, which may hold secrets."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from longstraw.config.settings import LongStrawConfig

SAMPLE_COLUMNS = ("row", "reward", "advantage", "completion")

Samples = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told about the run."""

    config: LongStrawConfig
    id: str  # the same through every restart
    first_step: int  # the first step that this process will report

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir or "")

    @property
    def name(self) -> str:
        return self.config.name or self.folder.name

    def project(self, *variables: str) -> str:
        """Return the setting `project`, or else the first of these environment variables that is set."""
        if self.config.project:
            return self.config.project
        for variable in variables:
            if name := os.environ.get(variable):
                return name
        return "longstraw"


class Client(Protocol):
    """The interface of a tracker. To add one, implement this and add it to `CLIENTS`."""

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None: ...

    def close(self, exit_code: int) -> None: ...


class TensorBoard:
    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(run.folder / "tensorboard", purge_step=run.first_step)

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        if samples:  # TensorBoard renders Markdown, in which indented lines stay plain text
            lines = re.split(r"\r\n?|\n", "\n\n".join(map(_as_text, samples)))
            self._writer.add_text("samples", "\n".join(f"    {line}" for line in lines), step)
        self._writer.flush()

    def close(self, exit_code: int) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, run: TrackedRun) -> None:
        if run.config.report_offline:  # otherwise wandb still uploads its errors, and keeps tables in the home folder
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
        self._run.define_metric("*", step_metric="step")  # wandb's own step could not go back on a restart

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        data: dict[str, Any] = {**numbers, "step": step}
        if samples:
            rows = [[step, *(sample[column] for column in SAMPLE_COLUMNS)] for sample in samples]
            data["samples"] = self._table(["step", *SAMPLE_COLUMNS], rows)
        self._run.log(data)

    def close(self, exit_code: int) -> None:
        self._run.finish(exit_code)


class SwanLab:
    def __init__(self, run: TrackedRun) -> None:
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
        data: dict[str, Any] = dict(numbers)
        if samples:
            data["samples"] = [self._text(_as_text(sample)) for sample in samples]
        self._run.log(data, step=step)

    def close(self, exit_code: int) -> None:
        if exit_code == 0:
            self._run.finish("success", None)
        elif exit_code > 128:  # a signal
            self._run.finish("aborted", None)
        else:
            self._run.finish("crashed", f"exit code {exit_code}")


class MLflow:
    """Logs to the server that MLFLOW_TRACKING_URI names, or else to `mlruns` in the run folder."""

    def __init__(self, run: TrackedRun) -> None:
        if run.config.report_offline:
            os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        uri = None
        if run.config.report_offline or not mlflow.is_tracking_uri_set():
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
            uri = (run.folder / "mlruns").as_uri()
        self._entities = mlflow.entities
        self._client = client = mlflow.MlflowClient(uri)
        project = run.project("MLFLOW_EXPERIMENT_NAME")
        found = client.get_experiment_by_name(project)
        experiment = found.experiment_id if found else client.create_experiment(project)
        earlier = client.search_runs([experiment], f"tags.longstraw_run = '{run.id}'")
        if earlier:
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
            return
        tags = {"longstraw_run": run.id, "mlflow.note.content": run.config.description or ""}
        self._id = client.create_run(experiment, tags=tags, run_name=run.name).info.run_id
        settings = run.config.model_dump(mode="json").items()
        client.log_batch(self._id, params=[self._entities.Param(name, str(value)[:500]) for name, value in settings])

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        now = int(time.time() * 1000)
        names = {name: re.sub(r"[^/\w.\- ]", "_", name) for name in numbers}  # MLflow refuses other characters
        metrics = [self._entities.Metric(names[name], value, now, step) for name, value in numbers.items()]
        self._client.log_batch(self._id, metrics)
        if samples:
            self._client.log_text(self._id, "\n\n".join(map(_as_text, samples)), f"samples/step-{step:06d}.txt")

    def close(self, exit_code: int) -> None:
        status = "KILLED" if exit_code > 128 else "FAILED"
        self._client.set_terminated(self._id, status if exit_code else "FINISHED")


class Trackio:
    def __init__(self, run: TrackedRun) -> None:
        if run.config.report_offline:
            if os.environ.get("TRACKIO_SPACE_ID") or os.environ.get("TRACKIO_SERVER_URL"):
                raise RuntimeError("the run is offline, and Trackio's variables name a Space or a server")
            os.environ.setdefault("TRACKIO_DIR", str(run.folder / "trackio"))
        import trackio

        self._table = trackio.Table
        self._run = trackio.init(
            project=run.project("TRACKIO_PROJECT"),
            name=run.name,
            config=run.config.model_dump(mode="json"),
            resume="allow" if run.first_step else "never",  # it knows a run only by its name
            embed=False,
            capture_console=False,
        )

    def log(self, step: int, numbers: Mapping[str, float], samples: Samples) -> None:
        data: dict[str, Any] = dict(numbers)
        if samples:
            data["samples"] = self._table(data=[{name: sample[name] for name in SAMPLE_COLUMNS} for sample in samples])
        self._run.log(data, step=step)

    def close(self, exit_code: int) -> None:
        self._run.finish()


# Each name is also that of the tracker's package, and of the extra that installs it.
CLIENTS: dict[str, Callable[[TrackedRun], Client]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "swanlab": SwanLab,
    "mlflow": MLflow,
    "trackio": Trackio,
}
# The pattern that a project's name must match, for the trackers that restrict it.
PROJECT_NAMES = {"wandb": r"[^/\\#?%:]{1,128}", "swanlab": r"[0-9a-zA-Z_+.-]{1,100}"}


def _as_text(sample: Mapping[str, Any]) -> str:
    return f"row {sample['row']}, reward {sample['reward']}:\n{sample['completion']}"
