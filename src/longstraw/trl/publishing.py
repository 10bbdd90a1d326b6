"""Saving the model of a TRL trainer, and uploading it."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from longstraw.errors import UserError
from longstraw.evaluate.export.card import write_card
from longstraw.models.load.locating import EMA
from longstraw.models.save.saving import Saver
from longstraw.parallel.shards import is_shard
from longstraw.records.output import writing
from longstraw.records.output_dir import FINAL


def save_finished(run: Path, folder: Path, step: int, tags: Sequence[str] = (), datasets: Sequence[str] = ()) -> None:
    """Copy a run's final weights, which are in full precision, and write their card."""
    with writing(folder):
        if folder.resolve() != (run / FINAL).resolve():
            shutil.copytree(run / FINAL, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(EMA))
        write_card(folder, run, step, tags, datasets)


def save_present(model: Any, tokenizer: Any, folder: Path) -> None:
    """Save the model as it is in memory."""
    if any(map(is_shard, model.parameters())):
        raise UserError("The weights are sharded, so only a checkpoint can save them. Set control.should_save.")
    with writing(folder):
        Saver().save(folder, model, model.state_dict())
        tokenizer.save_pretrained(folder)
        write_card(folder, None, None)


def upload(
    folder: Path, repository: str, message: str, token: str | None, private: bool | None, revision: str | None
) -> Any:
    """Upload a folder as one commit, creating the repository and the branch if need be. Return the commit."""
    api = HfApi(token=token)
    repository = api.create_repo(repository, private=private, exist_ok=True).repo_id
    if revision:
        api.create_branch(repository, branch=revision, exist_ok=True)
    return api.upload_folder(repo_id=repository, folder_path=folder, commit_message=message, revision=revision)
