"""The server's routes, under vLLM's names."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from longstraw.agents.endpoint.http import SECONDS_BETWEEN_KEEP_ALIVES, bearer_key, read_body, replying
from longstraw.agents.endpoint.protocol import BODY_BYTES_PER_TOKEN, Refusal
from longstraw.errors import UserError, brief
from longstraw.serve.completions import Completions, ServedChat, ServedCompletion
from longstraw.serve.scheduler import Job, Scheduler
from longstraw.serve.weights import Adapter, ServedWeights
from longstraw.web import is_loopback

Handler = Callable[[Request], Awaitable[Response]]

_MOST_ADAPTERS = 256
_LEAST_BODY_BYTES = 2**26
_SMALL_BODY_BYTES = 2**16


class _Unloading(BaseModel):
    lora_name: Annotated[str, Field(min_length=1)]


class _Loading(_Unloading):
    lora_path: Annotated[str, Field(min_length=1)]
    load_inplace: bool = False


class _Reloading(BaseModel):
    method: Literal["reload_weights"]
    kwargs: Annotated[dict[Literal["weights_path"], str], Field(min_length=1)]


class _Version(BaseModel):
    new_version: str


class Routes:
    """`name` is the served model's, and `root` says where its base came from."""

    def __init__(
        self,
        scheduler: Scheduler,
        completions: Completions,
        *,
        name: str,
        root: str,
        api_key: str | None,
        adapter_dir: Path | None,
    ) -> None:
        self._scheduler = scheduler
        self._completions = completions
        self._name = name
        self._root = root
        self._api_key = api_key
        self._adapter_dir = adapter_dir
        self._adapters: dict[str, Adapter] = {}
        self._weight_version = "default"
        self._watchers: set[asyncio.Task[None]] = set()

    def all(self) -> list[Route]:
        posts: dict[str, Handler] = {
            "/v1/chat/completions": partial(self._complete, ServedChat),
            "/v1/completions": partial(self._complete, ServedCompletion),
            "/v1/load_lora_adapter": self._load,
            "/v1/unload_lora_adapter": self._unload,
            "/reset_prefix_cache": self._reset_prefix_cache,
            "/collective_rpc": self._reload,
            "/update_weight_version": self._name_version,
        }
        return [
            Route("/health", self._health),
            Route("/v1/models", partial(self._guarded, self._models)),
            Route("/weight_info", partial(self._guarded, self._tell_version)),
            *(Route(path, partial(self._guarded, handler), methods=["POST"]) for path, handler in posts.items()),
        ]

    async def _guarded(self, handler: Handler, request: Request) -> Response:
        if self._api_key:
            if not secrets.compare_digest(bearer_key(request).encode(), self._api_key.encode()):
                raise Refusal(401, "The API key is not this server's.", "invalid_api_key")
        elif "origin" in request.headers or not is_loopback(request.url.hostname or ""):
            # Any web page can have a browser send requests to loopback.
            raise Refusal(403, "A server with no key answers only to a loopback address, and to no web page.")
        return await handler(request)

    async def _health(self, _request: Request) -> Response:
        return Response()

    async def _models(self, _request: Request) -> Response:
        common = {"object": "model", "created": 0, "owned_by": "longstraw"}
        length = self._completions.max_model_len
        cards = [{**common, "id": self._name, "root": self._root, "parent": None, "max_model_len": length}]
        cards[0]["adapter_dir"] = str(self._adapter_dir or "")
        for name, adapter in self._adapters.items():
            cards.append({**cards[0], "id": name, "root": str(adapter.folder), "parent": self._name})
        return JSONResponse({"object": "list", "data": cards})

    async def _complete(self, kind: type[ServedChat | ServedCompletion], request: Request) -> Response:
        most_bytes = _LEAST_BODY_BYTES + BODY_BYTES_PER_TOKEN * self._completions.max_model_len
        parsed: Any = await read_body(request, kind, most_bytes)
        model = parsed.model or self._name
        if model != self._name and model not in self._adapters:
            raise Refusal(404, f"The model {brief(model)} does not exist. This server has {self._name}.")
        pending = await run_in_threadpool(self._completions.begin, parsed, model, self._adapters.get(model))
        self._scheduler.submit(pending.jobs)
        ready = asyncio.gather(*(asyncio.wrap_future(job.future) for job in pending.jobs), return_exceptions=True)
        watcher = asyncio.create_task(_cancel_if_abandoned(request, pending.jobs))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        ready.add_done_callback(lambda _: watcher.cancel())

        await asyncio.wait([ready], timeout=SECONDS_BETWEEN_KEEP_ALIVES)  # until then, a failure can have its status
        if ready.done():
            for outcome in ready.result():
                if isinstance(outcome, BaseException):
                    raise Refusal(500, str(outcome))
        return replying(request, ready, pending.reply, bool(parsed.stream))

    async def _load(self, request: Request) -> Response:
        loading = await read_body(request, _Loading, _SMALL_BODY_BYTES)
        name, folder = loading.lora_name, self._allowed_folder(loading.lora_path)
        if name == self._name or (name in self._adapters and not loading.load_inplace):
            raise Refusal(400, f"The model {brief(name)} has already been loaded.")
        if len(self._adapters) >= _MOST_ADAPTERS and name not in self._adapters:
            raise Refusal(400, f"The server holds {_MOST_ADAPTERS} adapters, which is its limit. Unload some.")
        try:
            adapter = await run_in_threadpool(Adapter.read, folder)
        except UserError as error:
            raise Refusal(400, str(error)) from None
        await self._change(lambda weights: weights.activate(adapter))  # which shows whether it fits
        self._adapters[name] = adapter
        return PlainTextResponse("Success: the adapter is loaded.")

    async def _unload(self, request: Request) -> Response:
        name = (await read_body(request, _Unloading, _SMALL_BODY_BYTES)).lora_name
        if self._adapters.pop(name, None) is None:
            raise Refusal(404, f"The adapter {brief(name)} is not loaded.")
        return PlainTextResponse("Success: the adapter is unloaded.")

    async def _reset_prefix_cache(self, _request: Request) -> Response:
        await self._change(lambda weights: None)
        return JSONResponse({"success": True})

    async def _reload(self, request: Request) -> Response:
        reloading = await read_body(request, _Reloading, _SMALL_BODY_BYTES)
        folder = self._allowed_folder(reloading.kwargs["weights_path"])
        await self._change(lambda weights: weights.reload(folder))
        return JSONResponse({"results": [None]})

    async def _name_version(self, request: Request) -> Response:
        self._weight_version = (await read_body(request, _Version, _SMALL_BODY_BYTES)).new_version
        return JSONResponse({"success": True, "new_version": self._weight_version})

    async def _tell_version(self, _request: Request) -> Response:
        return JSONResponse({"weight_version": self._weight_version})

    async def _change(self, change: Callable[[ServedWeights], None]) -> None:
        try:
            await asyncio.wrap_future(self._scheduler.with_empty_cache(change))
        except UserError as error:
            raise Refusal(400, str(error)) from None

    def _allowed_folder(self, path: str) -> Path:
        """Return the folder, if it and its files lie in `adapter_dir` once links are followed."""
        allowed = self._adapter_dir
        if allowed is None:
            raise Refusal(403, "This server loads no weights, as it was started without --adapter_dir.")
        try:
            folder = Path(path).resolve()
            is_inside = folder.is_relative_to(allowed)
            if is_inside and all(file.resolve().is_relative_to(allowed) for file in folder.iterdir()):
                return folder
        except (OSError, ValueError, RuntimeError):
            raise Refusal(404, f"The server cannot read the folder {brief(path, 300)}.") from None
        raise Refusal(403, f"{brief(path, 300)} is not within the server's --adapter_dir.")


async def _cancel_if_abandoned(request: Request, jobs: list[Job]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    for job in jobs:
        job.future.cancel()
