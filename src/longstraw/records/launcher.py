"""What a launcher such as torchrun tells the processes that it starts."""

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
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    restarts: bool

    @classmethod
    def find(cls) -> Self | None:
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return None
        ranks = _number("WORLD_SIZE")
        local = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE") or ranks
        return cls(_number("RANK"), ranks, *local, _number("TORCHELASTIC_MAX_RESTARTS") > 0)

    def settled(self, config: LongStrawConfig) -> LongStrawConfig:
        """A launcher of one process may still leave it to start the others."""
        if self.ranks > 1 and "num_gpus" in config.model_fields_set and config.num_gpus != self.ranks:
            raise UserError(
                f"num_gpus is {config.num_gpus}, but the launcher started {self.ranks} ranks. Set it to that."
            )
        if self.restarts and not config.output_dir:
            raise UserError("The launcher restarts this job when it fails, so it needs an output_dir to resume from.")
        return config.updated({"num_gpus": self.ranks}) if self.ranks > 1 else config

    @staticmethod
    def identity() -> str:
        """The same for each start of a job by one torchrun on one machine."""
        parent = psutil.Process(os.getppid())
        return f"{platform.node()}:{parent.pid}:{parent.create_time() - psutil.boot_time():.0f}"


def is_restart(config: LongStrawConfig, launchers: list[str]) -> bool:
    """Whether output_dir holds a run that one of these launchers began."""
    folder = run_path(config)
    return bool(config.output_dir and is_run(folder) and {*read_record(folder).get("launchers", ())} & {*launchers})


def _number(name: str) -> int:
    text = os.environ.get(name, "0")
    if not text.isdecimal():
        raise UserError(f"The variable {name} is {text!r}, where a launcher would have set a whole number. Unset it.")
    return int(text)
