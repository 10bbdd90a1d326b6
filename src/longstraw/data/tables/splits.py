"""Sorting the data files of a folder into splits, and choosing the split to read."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from longstraw.errors import UserError, brief

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
UNDIVIDED = ""  # the name of the only split of a folder that has none

_DEFAULT_SPLITS = {"train_data": ("train",), "eval_data": ("validation", "valid", "val", "dev", "eval", "test")}
_SPLIT_OF_WORD = {  # the split that a word in a file's name stands for
    **{name: name for name in _DEFAULT_SPLITS["train_data"] + _DEFAULT_SPLITS["eval_data"]},
    **dict.fromkeys(("training", "trainset"), "train"),
    **dict.fromkeys(("testing", "testset", "heldout", "holdout"), "test"),
}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json")


def suffix_of(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a final ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def choose_split(splits: Collection[str], wanted: str, setting: str, location: str) -> str:
    """Return the `wanted` split if one is named, or else the default split of `setting`, or else the only split."""
    if wanted:
        candidates = [wanted]
    else:
        candidates = list(_DEFAULT_SPLITS[setting])
        if len(splits) == 1:
            candidates.extend(splits)
    for split in candidates:
        if split in splits:
            return split
    advice = f"Write {location}@SPLIT, with one of {', '.join(splits)}." if any(splits) else "It is not divided."
    raise UserError(f"{setting} {location} has no split {brief(candidates[0])}. {advice}")


def files_by_split(folder: Path, setting: str, takes_text: bool) -> dict[str, list[Path]]:
    """Return a folder's data files by split, in the order in which they are read.

    Where their names do not tell training data from test data, the only split is `UNDIVIDED`.
    """
    if _is_saved_dataset(folder):
        return _saved_shards(folder)
    files, are_texts = _data_files(folder, setting, takes_text)
    splits = _group_by_name(folder, files, r"[^a-z]+")
    if are_texts and "train" not in splits:  # a book's title may have any word, so only a whole name counts
        splits = _group_by_name(folder, files, r"[/\\.].*")
    if UNDIVIDED not in splits:
        return splits
    held_out = sorted(splits.keys() - {"train", UNDIVIDED})
    if held_out and (setting == "train_data" or "train" in splits):
        raise UserError(
            f"In {folder}, {splits[held_out[0]][0].name} is named as a held-out split, and {splits[UNDIVIDED][0].name} "
            "as none. Give one file, or put 'train' in the names of those to train on."
        )
    return {UNDIVIDED: files}


def _is_saved_dataset(folder: Path) -> bool:
    """Return whether `datasets` wrote this folder with `save_to_disk`, without the slow import of `datasets`."""
    try:
        if (folder / "dataset_dict.json").is_file():
            return True
        return (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    except OSError as error:
        raise _unreadable(folder, error) from None


def _saved_shards(folder: Path) -> dict[str, list[Path]]:
    """Ask `datasets` for the Arrow files of each split. It only maps them into memory.

    The files are then read like any others. So a message can name the shard, a row can name a file beside it, and
    columns that a saved format hides are still there.
    """
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False)
    except Exception as error:  # datasets, fsspec and pyarrow each raise classes of their own
        raise _unreadable(folder, error) from error
    if isinstance(saved, datasets.DatasetDict):
        return {split: _shards_in(folder / split, dataset) for split, dataset in saved.items()}
    return {UNDIVIDED: _shards_in(folder, saved)}


def _shards_in(folder: Path, dataset: Any) -> list[Path]:
    return [folder / Path(shard["filename"]).name for shard in dataset.cache_files]


def _data_files(folder: Path, setting: str, takes_text: bool) -> tuple[list[Path], bool]:
    """Return the folder's tables or its text files, and whether they are text files. It may not hold both kinds."""
    try:
        tables = _matching_files(folder, "*", SUFFIXES) or _matching_files(folder, "*/*", SUFFIXES)
        texts = _matching_files(folder, "**/*", TEXT_SUFFIXES) if takes_text else []
    except OSError as error:
        raise _unreadable(folder, error) from None
    texts = [file for file in texts if not re.match("(?i)readme|licen[cs]e", file.name)]
    if tables and texts:
        raise UserError(f"{folder} holds both {tables[0].name} and the text {texts[0].name}. Keep one kind in it.")
    if not tables and not texts:
        suffixes = SUFFIXES + TEXT_SUFFIXES if takes_text else SUFFIXES
        raise UserError(f"{setting} {folder} holds no file that ends in {', '.join(suffixes)}.")
    return tables or texts, bool(texts)


def _matching_files(folder: Path, pattern: str, suffixes: Sequence[str]) -> list[Path]:
    """List files in name order, leaving out hidden ones and the metadata of `datasets`."""
    files = []
    for file in folder.glob(pattern):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.is_file() and suffix_of(file) in suffixes and not is_hidden and file.name not in _NOT_DATA:
            files.append(file)
    return sorted(files)


def _group_by_name(folder: Path, files: Sequence[Path], word_separator: str) -> dict[str, list[Path]]:
    """Put each file in the split that the first such word of its path names."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        words = re.split(word_separator, str(file.relative_to(folder)).lower())
        named = [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]
        splits.setdefault(named[0] if named else UNDIVIDED, []).append(file)
    return splits


def _unreadable(folder: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read the data set in {folder}: {type(error).__name__}: {error}")
