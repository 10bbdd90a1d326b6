"""Saving one model again and again, from another thread than the one that trains it."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from longstraw.compat.registries import shallow_clone
from longstraw.models.save.saving import ADAPTER_WEIGHTS, SavesModel
from longstraw.models.sharding.weights import unsharded_stand_ins


class Resaver:
    """PEFT takes longer to pick an adapter's weights than to write them, and asks the hub each time. So where its
    first file held just the live tensors, later ones are written directly, and its other files are copied.
    """

    def __init__(
        self, saver: SavesModel, model: Any, tokenizer: Any, state_of: Callable[[Any], dict[str, Tensor]]
    ) -> None:
        self._saver, self._model, self._state_of = saver, _twin(model), state_of
        self._adapter: dict[str, Tensor] | None = None
        with TemporaryDirectory(prefix="longstraw-") as folder:  # two threads must not use one tokenizer
            if tokenizer is not None:
                tokenizer.save_pretrained(Path(folder) / saver.tokenizer_folder)
            self._files = _contents(Path(folder))

    def save(self, folder: Path) -> None:
        if self._adapter:
            folder.mkdir(parents=True)
            save_file(self._adapter, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        else:
            self._save_in_full(folder)
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def _save_in_full(self, folder: Path) -> None:
        model, state = self._model, self._state_of(self._model)
        with unsharded_stand_ins(model):
            self._saver.save(folder, model, state)
            if isinstance(model, PeftModel) and list(model.peft_config) == ["default"]:
                adapter = get_peft_model_state_dict(model, state, save_embedding_layers=False)
                if _is_live(adapter, state) and _names_in(folder / ADAPTER_WEIGHTS) == adapter.keys():
                    self._files, self._adapter = _contents(folder) | self._files, adapter


def _is_live(tensors: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> bool:
    """Whether each is another tensor of `state`, and not one that was made from it."""
    places = {tensor.data_ptr() for tensor in tensors.values() if tensor.is_contiguous()}
    return len(places) == len(tensors) and places <= {tensor.data_ptr() for tensor in state.values()}


def _names_in(path: Path) -> set[str]:
    with safe_open(path, "pt") as file:
        return set(file.keys())


def _contents(folder: Path) -> dict[Path, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ADAPTER_WEIGHTS)
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def _twin(model: nn.Module) -> Any:
    """Return the same tensors in other modules, which another thread can save while the engine patches the model."""
    copies: dict[int, Any] = {}  # by the original's id, so that a shared module or config stays shared

    def clone(module: nn.Module) -> nn.Module:
        if id(module) not in copies:
            attributes = vars(copies.setdefault(id(module), shallow_clone(module, clone)))
            for name in ("config", "peft_config"):
                if name in attributes:
                    attributes[name] = copy.deepcopy(attributes[name], copies)
        return copies[id(module)]

    return clone(model)
