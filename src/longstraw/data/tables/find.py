"""From what a user names as data to its tables: a file, a folder, a saved or hub data set, or rows in Python."""

import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from longstraw.data.tables.delimited import Delimited
from longstraw.data.tables.document import Document
from longstraw.data.tables.json_values import JsonValues
from longstraw.data.tables.jsonl import JsonLines
from longstraw.data.tables.table import BadRow, IsRow, Place, Record, Spool, Table, Values
from longstraw.data.tables.text import BYTE_ORDER_MARK, open_text
from longstraw.errors import UserError, brief

FROM_PYTHON = "<python>"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")

_SPLITS = {"train_data": ("train",), "eval_data": ("validation", "valid", "val", "dev", "eval", "test")}
_SPELLINGS = {  # in the names of files
    **{name: name for names in _SPLITS.values() for name in names},
    **dict.fromkeys(("training", "trainset"), "train"),
    **dict.fromkeys(("testing", "testset", "heldout", "holdout"), "test"),
}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_OTHER_FORMATS = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"\x28\xb5\x2f\xfd": "Zstandard", b"BZh9": "bzip2"}


@dataclass(frozen=True)
class Found:
    location: str  # absolute, and with the split that was chosen
    tables: list[Table]
    _working_folder: Path = field(default_factory=Path.cwd)

    def folder_of(self, table: Table) -> Path | None:
        """Where the files that its rows name are. A hub data set must not be able to name this machine's files."""
        return table.path.parent if table.path else self._working_folder if self.location == FROM_PYTHON else None


def find_tables(data: Any, setting: str, is_row: IsRow, mapped: Mapping[str, str], takes_text: bool = False) -> Found:
    """`data` is a location, a `datasets.Dataset`, or a list of dicts. A location may end in `@split`.

    If it `takes_text`, a text file is a table of one row.
    """
    spool = Spool()

    def opened(file: Path) -> Table:
        is_text = takes_text and _suffix(file) in TEXT_SUFFIXES
        return Document(file) if is_text else _open(file, spool, is_row, mapped)

    if not isinstance(data, str):
        return Found(FROM_PYTHON, [_from_python(data, setting, spool)])
    if data == FROM_PYTHON:
        raise UserError(f"That run was given its {setting} in Python. Name a file with --{setting}.")
    name, _, split = (data, "", "") if Path(data).expanduser().exists() or "@" not in data else data.rpartition("@")
    path = Path(name).expanduser()
    if path.is_file() and not split:
        return Found(str(path.absolute()), [opened(path)])
    if path.is_dir():
        splits = _splits_of(path, setting, takes_text)
        split = _choose(splits, split, setting, name)
        tables = list(map(opened, splits[split]))
        return Found(f"{path.absolute()}{split and '@'}{split}", tables)
    if path.exists():
        problem = (
            "has no splits" if split else "is not a regular file. Rows are read more than once, so save them first"
        )
        raise UserError(f"{setting} {path} {problem}.")
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id or _suffix(path) in (*SUFFIXES, *TEXT_SUFFIXES) or path.parent.is_dir():
        raise UserError(f"{setting} {path} does not exist. Give a file, a folder, or a hub data set as owner/name.")
    return _from_hub(hub_id[1], hub_id[2], split, setting, spool)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(path: Path, spool: Spool, is_row: IsRow, mapped: Mapping[str, str]) -> Table:
    """By what the file starts with, and then by its name."""
    with open_text(path) as text:
        start = text.stream.read(4096)
    magic, suffix = start[:6].encode(errors="surrogateescape"), _suffix(path)
    if magic.startswith((b"PAR1", b"ARROW1")) or suffix in (".parquet", ".arrow"):
        from longstraw.data.tables.arrow import ArrowTable, file_batches, parquet_batches

        batches = parquet_batches if magic.startswith(b"PAR1") or suffix == ".parquet" else file_batches
        return ArrowTable(str(path), path.absolute(), partial(batches, path), spool)
    if kind := _OTHER_FORMATS.get(magic[:4]):
        raise UserError(f"{path} is {kind}, which is not read. Save it as JSON Lines, CSV or Parquet.")
    start = start.lstrip(BYTE_ORDER_MARK).lstrip()
    if suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and start and start[0] not in "[{"):
        return Delimited(path, spool, is_row, mapped, "\t" if suffix == ".tsv" else ",")
    if suffix == ".json" or re.match(r"\[\s*\{|\{[ \t]*\n", start):
        return JsonValues(path, spool, is_row)
    return JsonLines(path, spool)


def _splits_of(folder: Path, setting: str, takes_text: bool = False) -> dict[str, list[Path]]:
    """A folder's files by split. Where names do not tell training data from test data, the one split is ''."""
    try:
        if (folder / "dataset_dict.json").is_file():
            names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return {name: _splits_of(folder / name, setting)[""] for name in names}
        if (folder / "state.json").is_file() and any(folder.glob("*.arrow")):
            return {
                "": [
                    folder / entry["filename"]
                    for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]
                ]
            }
        files = _data_files(folder, "*", SUFFIXES) or _data_files(folder, "*/*", SUFFIXES)
        texts = _data_files(folder, "**/*", TEXT_SUFFIXES) if takes_text else []
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the data set in {folder}: {type(error).__name__}: {error}") from None
    texts = [file for file in texts if not re.match("(?i)readme|licen[cs]e", file.name)]
    if files and texts:
        raise UserError(f"{folder} holds both {files[0].name} and the text {texts[0].name}. Keep one kind in it.")
    if not (files := files or texts):
        endings = ", ".join(SUFFIXES + TEXT_SUFFIXES * takes_text)
        raise UserError(f"{setting} {folder} holds no file that ends in {endings}.")
    splits = _by_name(folder, files, r"[^a-z]+")
    if texts and "train" not in splits:  # a book's title may have any word, so only a whole name counts
        splits = _by_name(folder, files, r"[/\\.].*")
    if "" not in splits:
        return splits
    held_out = sorted(splits.keys() - {"train", ""})
    if held_out and (setting == "train_data" or "train" in splits):
        raise UserError(
            f"In {folder}, {splits[held_out[0]][0].name} is named as a held-out split, and {splits[''][0].name} as "
            "none. Give one file, or put 'train' in the names of those to train on."
        )
    return {"": files}


def _by_name(folder: Path, files: Sequence[Path], between_words: str) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in files:
        words = re.split(between_words, str(file.relative_to(folder)).lower())
        splits.setdefault(next((_SPELLINGS[word] for word in words if word in _SPELLINGS), ""), []).append(file)
    return splits


def _data_files(folder: Path, pattern: str, suffixes: Sequence[str]) -> list[Path]:
    found = (file for file in folder.glob(pattern) if file.is_file() and _suffix(file) in suffixes)
    shown = (file for file in found if not any(part.startswith(".") for part in file.relative_to(folder).parts))
    return sorted(file for file in shown if file.name not in _NOT_DATA)


def _choose(splits: Mapping[str, Any], wanted: str, setting: str, name: str) -> str:
    only = list(splits) if len(splits) == 1 else []
    if (found := next((s for s in ([wanted] if wanted else [*_SPLITS[setting], *only]) if s in splits), None)) is None:
        known = f"Write {name}@SPLIT, with one of {', '.join(splits)}." if any(splits) else "It is not divided."
        raise UserError(f"{setting} {name} has no split {brief(wanted or _SPLITS[setting][0])}. {known}")
    return found


def _from_hub(name: str, subset: str | None, split: str, setting: str, spool: Spool) -> Found:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:  # the hub and datasets each raise classes of their own
        raise UserError(
            f"{setting} {name} is no file or folder, and cannot be loaded from the hub as owner/name:subset@split: "
            f"{' '.join(str(error).split())[:300]}"
        ) from error
    split = _choose(splits, split, setting, name)
    location = f"{name}{f':{subset}' if subset else ''}@{split}"
    return Found(location, [_from_python(splits[split], location, spool)])


def _from_python(data: Any, name: str, spool: Spool) -> Table:
    if hasattr(data, "with_format") and hasattr(data, "num_rows") and not isinstance(data, Mapping):
        from longstraw.data.tables.arrow import ArrowTable, dataset_batches

        if data.format["type"] != "custom":  # a transform shows only as rows are taken
            return ArrowTable(name, None, partial(dataset_batches, data), spool)
    elif not isinstance(data, Sequence):
        raise UserError(f"{name} must be a path, a datasets.Dataset or a list of dicts, not a {type(data).__name__}.")
    return _Listed(name, data)


class _Listed:
    unit = "row"
    path: Path | None = None

    def __init__(self, name: str, rows: Sequence[Any]) -> None:
        self.name, self._rows = name, rows

    def scan(self) -> Iterator[Record]:
        for number, row in enumerate(self._rows, start=1):
            values = _plain(row) if isinstance(row, Mapping) else BadRow(f"a row must be a dict, not {brief(row)}")
            yield Record(Place(number), values, number / len(self._rows))

    def load(self, place: Place) -> Values:
        return copy.deepcopy(_plain(self._rows[place.number - 1]))


def _plain(value: Any) -> Any:
    """As `datasets` would give it: pandas holds lists as arrays, and the engine gives ids as tensors."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if type(value) in (list, tuple) else value
