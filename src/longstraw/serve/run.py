"""Opening a run or a model as a server."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from longstraw.config.settings import LongStrawConfig
from longstraw.engine.decode.sampling import LogprobsMode
from longstraw.errors import UserError
from longstraw.evaluate.frozen import load_frozen
from longstraw.evaluate.target import Target
from longstraw.models.load.source import ModelSource, find_source
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.model_specs.base import Workload
from longstraw.objectives.model_specs.causal import CausalLMSpec
from longstraw.serve.completions import Completions
from longstraw.serve.scheduler import Scheduler
from longstraw.serve.weights import ServedWeights
from longstraw.web import is_loopback

_PLANNED_RESPONSES = 64  # that decode at once, if they fit
_LEAST_ROW_TOKENS = 512  # a longer response goes on from a span of its own
_LEAST_CACHED_TOKENS = 2**15


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    adapter_dir: Path | None = None
    served_model_name: str | None = None
    cached_tokens: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"


@contextmanager
def open_server(
    run_or_model: str | os.PathLike[str], checkpoint: str | None, options: ServerOptions, settings: Mapping[str, Any]
) -> Iterator[tuple[str, Scheduler]]:
    """Load the model and listen. Yields the server's address, and the scheduler that the caller is to run."""
    _check(options)
    from longstraw.agents.endpoint.http import WebServer, bound_socket
    from longstraw.serve.routes import Routes

    try:
        listener = bound_socket(options.host, options.port)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {options.host}, port {options.port}: {error}.") from None
    with listener:
        config, source = _find_model(run_or_model, checkpoint, settings)
        tokenizer = source.load_tokenizer(config)
        context, guard = load_frozen(
            config, CausalLMSpec(source), tokenizer, Workload(source.prompt_limit(config), trains=False), Terminal()
        )
        weights = ServedWeights(context.model, source, swaps_adapters=options.adapter_dir is not None)
        cached_tokens = options.cached_tokens or max(_LEAST_CACHED_TOKENS, source.context_length)
        scheduler = Scheduler(context, guard, weights, cached_tokens)
        routes = Routes(
            scheduler,
            Completions(context, options.logprobs_mode),
            name=options.served_model_name or os.fspath(run_or_model),
            root=source.location.base if source.location else "",
            api_key=options.api_key,
            adapter_dir=options.adapter_dir and options.adapter_dir.expanduser().resolve(),
        )
        with closing(WebServer(routes.all(), listener)) as server:
            yield server.url, scheduler


def _check(options: ServerOptions) -> None:
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UserError("serve needs a web server. Install it with `pip install 'longstraw[agents]'`.")
    if not (options.api_key or is_loopback(options.host)):
        raise UserError(f"Other machines could reach {options.host}, so the server needs a key. Set VLLM_API_KEY.")
    if options.adapter_dir and options.adapter_dir.expanduser().is_file():
        raise UserError(f"adapter_dir {options.adapter_dir} is a file. Give the folder that will hold the runs.")
    if options.cached_tokens is not None and options.cached_tokens < 1:
        raise UserError("cached_tokens must be at least 1.")


def _find_model(
    run_or_model: str | os.PathLike[str], checkpoint: str | None, settings: Mapping[str, Any]
) -> tuple[LongStrawConfig, ModelSource]:
    config = Target.find(run_or_model, checkpoint, settings).only().config
    if not config.objective_spec.model.uses_engine:
        raise UserError(f"serve needs a causal LM, and this model is one for {config.objective}.")
    if "max_context_length" not in settings and config.max_context_length:
        # A run's limit says how long its rows were. Only one past the model's own has changed the model.
        unlimited = config.updated({"max_context_length": None})
        if find_source(unlimited, None).context_length >= config.max_context_length:
            config = unlimited
    source = find_source(config, None)
    row_tokens = min(max(config.max_completion_length, _LEAST_ROW_TOKENS), source.context_length // 2)
    serving = {
        "eval_responses": _PLANNED_RESPONSES,
        "max_completion_length": row_tokens,
        "min_completion_length": 0,
    }
    return source.settled(config.for_answering().updated(serving)), source
