"""Saves one model again at each checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from longstraw.models.save.saving import ADAPTER_WEIGHTS, SavesModel
from longstraw.models.sharding.weights import unsharded_stand_ins


class Resaver:
    """Saves a model and its tokenizer any number of times, with the weights that the model has then.

    PEFT takes ten times as long to pick an adapter's weights as to write them, and asks the hub each time. So where its
    first file held just the live tensors, later ones are written directly, and its other files are copied.
    """

    def __init__(
        self, saver: SavesModel, model: Any, tokenizer: Any, state_dict: Callable[[], dict[str, Tensor]]
    ) -> None:
        """`state_dict` returns the weights to save, which may be master weights or averages and not the model's own."""
        self._saver = saver
        self._model = model
        self._state_dict = state_dict
        self._adapter: dict[str, Tensor] | None = None  # the live tensors, once they are known to be the whole file
        with TemporaryDirectory(prefix="longstraw-") as folder:  # two threads must not use one tokenizer
            if tokenizer is not None:
                tokenizer.save_pretrained(Path(folder) / saver.tokenizer_folder)
            self._files = _read_files(Path(folder))  # those that are the same in every save

    def save(self, folder: Path) -> None:
        """Write the model and its tokenizer to `folder`, which must not exist yet.

        Nothing may run the model meanwhile, since both the engine and a save swap some of its parts for a while.
        """
        if self._adapter:
            folder.mkdir(parents=True)
            save_file(self._adapter, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        else:
            self._save_pretrained(folder)
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def _save_pretrained(self, folder: Path) -> None:
        """Save through the model's own library, and find out whether later saves can be written directly."""
        model = self._model
        state = self._state_dict()
        with unsharded_stand_ins(model):
            self._saver.save(folder, model, state)
            if not isinstance(model, PeftModel) or list(model.peft_config) != ["default"]:
                return
            adapter = get_peft_model_state_dict(model, state, save_embedding_layers=False)
        if _are_live(adapter, state) and _tensor_names(folder / ADAPTER_WEIGHTS) == adapter.keys():
            self._files = _read_files(folder) | self._files
            self._adapter = adapter


def _are_live(tensors: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> bool:
    """Return whether each of `tensors` is a different tensor of `state`, and not a copy that would go stale."""
    addresses = {tensor.data_ptr() for tensor in tensors.values() if tensor.is_contiguous()}
    live_addresses = {tensor.data_ptr() for tensor in state.values()}
    return len(addresses) == len(tensors) and addresses <= live_addresses


def _tensor_names(path: Path) -> set[str]:
    with safe_open(path, "pt") as file:
        return set(file.keys())


def _read_files(folder: Path) -> dict[Path, bytes]:
    """Return the contents of each file under `folder` but the adapter's weights, by its relative path."""
    contents = {}
    for path in folder.rglob("*"):
        if path.is_file() and path.name != ADAPTER_WEIGHTS:
            contents[path.relative_to(folder)] = path.read_bytes()
    return contents
