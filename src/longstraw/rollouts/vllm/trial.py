"""Trying the servers before any weights load: their model, their length, and whether they take our weights."""

import copy
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from longstraw.config.settings import LongStrawConfig
from longstraw.engine.decode.sampling import Sampling
from longstraw.errors import UserError
from longstraw.models.load.loading import load_config
from longstraw.models.load.source import ModelSource, skeleton
from longstraw.models.save.saving import ADAPTER_WEIGHTS
from longstraw.models.targets import add_lora
from longstraw.models.weights import skeleton_with_adapter
from longstraw.monitor.interface import Monitor
from longstraw.records.output import writing
from longstraw.records.output_dir import run_path
from longstraw.rollouts.vllm.pool import ServerPool
from longstraw.rollouts.vllm.protocol import Completion
from longstraw.rollouts.vllm.server import Description, Published, Server

_SHAPE = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def try_servers(
    config: LongStrawConfig, source: ModelSource, model: Any, tokens: int, monitor: Monitor, is_check: bool
) -> list[str]:
    """Return a line about each server, or raise `UserError`. `tokens` is the most that a request may need."""
    if is_check:
        config = config.updated({"vllm_server_timeout": 0})
    lines = []
    with ExitStack() as stack:
        adapter = stack.enter_context(_blank_adapter(config, source, model))
        pool = stack.enter_context(closing(ServerPool(config, source.vocabulary, monitor.warn)))
        for server in pool.servers:
            found = pool.submit(pool.retrying(Server.describe, [server], only_first=True)).result()
            _require_model(server, found, source, monitor, is_check)
            if found.max_model_len and found.max_model_len < tokens:
                raise UserError(
                    f"{server.url} takes {found.max_model_len:,} tokens, and a prompt with its response may have "
                    f"{tokens:,}. Raise its --max-model-len, lower max_context_length, or leave vllm_server_base_url "
                    "unset: the trainer itself samples at any length."
                )
            run = run_path(config).resolve()
            if found.adapter_dir is not None and not (found.adapter_dir and run.is_relative_to(found.adapter_dir)):
                raise UserError(f"{server.url} loads no weights from {run}. Give it an --adapter_dir that holds that.")
            pool.submit(pool.retrying(partial(_try_weights, adapter), [server], only_first=True)).result()
            length = f" up to {found.max_model_len:,} tokens" if found.max_model_len else ""
            takes = (
                "loads this run's adapter"
                if adapter
                else "has the routes that reload all weights from output_dir, if it sees that"
            )
            lines.append(f"{server.url} serves {found.model}{length}, and {takes}")
    return lines


async def _try_weights(adapter: Published | None, server: Server) -> None:
    if adapter is None:
        await server.reset_prefix_cache()
    try:
        await server.complete(Completion(np.arange(3, 5, dtype=np.int32), 2, 0, Sampling(max_new_tokens=1)), adapter)
    finally:
        if adapter:
            await server.unload(adapter.name)


def _require_model(server: Server, found: Description, source: ModelSource, monitor: Monitor, is_check: bool) -> None:
    """Raise if the server surely has another model. A copy may have another name, so a name alone proves nothing."""
    theirs, ours = found.root or found.model, source.location.base if source.location else None
    if not ours or Path(theirs).name.lower() == Path(ours).name.lower():
        return
    problem = f"{server.url} serves {theirs}, and the run trains {ours}."
    if Path(theirs).is_absolute() and (Path(theirs) / "config.json").is_file():
        their_config, our_config = load_config(theirs, False).get_text_config(), source.stored_config.get_text_config()
        if any(getattr(their_config, name, None) != getattr(our_config, name, None) for name in _SHAPE):
            raise UserError(f"{problem} Start it with that model.")
    elif is_check and _HUB_ID.fullmatch(theirs) and _HUB_ID.fullmatch(ours):
        raise UserError(f"{problem} Start it with that model.")
    monitor.warn(f"{problem} Unless that is a copy, the first step will stop at max_logprob_gap.")


@contextmanager
def _blank_adapter(config: LongStrawConfig, source: ModelSource, model: Any) -> Iterator[Published | None]:
    """Write an adapter of zeros, shaped like the run's, where the run will write. Yields None if it trains none."""
    adapted = _with_adapter(config, source, model)
    if adapted is None:
        yield None
        return
    shapes = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    run = run_path(config)
    new_folders = [folder for folder in (run, *run.parents) if not folder.exists()]
    with ExitStack() as stack:
        with writing(run):
            run.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, new_folders)
            parent = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=run)))
            parent.chmod(0o755)  # a server may run as another user
            folder = parent / f"longstraw-trial-{secrets.token_hex(4)}"
            adapted.active_peft_config.save_pretrained(folder)
            zeros = {name: torch.zeros(weight.shape, dtype=torch.bfloat16) for name, weight in shapes.items()}
            save_file(zeros, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
            del zeros
        yield Published(folder, 0, is_adapter=True)


def _with_adapter(config: LongStrawConfig, source: ModelSource, model: Any) -> Any:
    """Return the model's skeleton with the run's adapter, or None."""
    own = getattr(model, "active_peft_config", None)
    if own is None and not config.lora_rank:
        return None
    if own is None and source.adapter:
        own = PeftConfig.from_pretrained(str(source.adapter))
    if own is None and config.peft_config is not None:
        return skeleton_with_adapter(source, config.peft_config)
    lm = skeleton(source.config)
    with torch.device("meta"):
        if own is not None:
            return get_peft_model(lm, copy.deepcopy(own))
        return add_lora(lm, config.lora_rank, config.lora_rank, config.lora_experts, config.lora_target_modules)


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
