"""Reading the environment that a launcher such as torchrun sets for the processes that it starts."""

import os
import platform
from dataclasses import dataclass
from typing import Self

import psutil

from longstraw.config.runs import is_run, read_record
from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError
from longstraw.records.output_dir import run_path


@dataclass(frozen=True)
class Launcher:
    """The launcher that started this process, as its environment variables describe it."""

    rank: int
    ranks: int  # the world size
    local_rank: int
    local_ranks: int
    restarts: bool  # whether it starts the job again after a failure

    @classmethod
    def find(cls) -> Self | None:
        """Return None if no launcher started this process."""
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return None
        ranks = _integer_variable("WORLD_SIZE")
        return cls(
            rank=_integer_variable("RANK"),
            ranks=ranks,
            local_rank=_integer_variable("LOCAL_RANK"),
            local_ranks=_integer_variable("LOCAL_WORLD_SIZE") or ranks,
            restarts=_integer_variable("TORCHELASTIC_MAX_RESTARTS") > 0,
        )

    def settled(self, config: LongStrawConfig) -> LongStrawConfig:
        """Check the settings against the launcher, and set `num_gpus` to its world size.

        If it started only one process, `num_gpus` stays, and that process starts the other ranks itself.
        """
        if self.ranks > 1 and "num_gpus" in config.model_fields_set and config.num_gpus != self.ranks:
            raise UserError(
                f"num_gpus is {config.num_gpus}, but the launcher started {self.ranks} ranks. Set it to that."
            )
        if self.restarts and not config.output_dir:
            raise UserError("The launcher restarts this job when it fails, so it needs an output_dir to resume from.")
        return config.updated({"num_gpus": self.ranks}) if self.ranks > 1 else config

    @staticmethod
    def identity() -> str:
        """Return a name for the launcher's process, which is the same each time that it restarts the job."""
        parent = psutil.Process(os.getppid())
        return f"{platform.node()}:{parent.pid}:{parent.create_time() - psutil.boot_time():.0f}"


def is_restart(config: LongStrawConfig, launchers: list[str]) -> bool:
    """Return whether `output_dir` holds a run that was begun by a launcher with one of these identities."""
    folder = run_path(config)
    if not config.output_dir or not is_run(folder):
        return False
    return not set(launchers).isdisjoint(read_record(folder).get("launchers", ()))


def _integer_variable(name: str) -> int:
    text = os.environ.get(name, "0")
    if not text.isdecimal():
        raise UserError(f"The variable {name} is {text!r}, where a launcher would have set a whole number. Unset it.")
    return int(text)
