"""One vLLM server, which is given each version of the weights when it is first to sample from it."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from longstraw.config.runs import read_json
from longstraw.config.settings import LongStrawConfig
from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.sampling import Sampling
from longstraw.errors import UserError
from longstraw.models.load.locating import ADAPTER_CONFIG
from longstraw.rollouts.vllm.protocol import Completion, FaultyReply
from longstraw.rollouts.vllm.sharing import SharedWork
from longstraw.web import HttpError, JsonClient

_SHORT_REQUEST_SECONDS = 30
_LEAST_SECONDS_BETWEEN_CHECKS = 1.0
# vLLM answers 500 to an adapter that it cannot take. These words tell that from a passing fault.
_REFUSALS = ("max_lora_rank", "support", "target modules", "is_3d_lora_weight", "mixed-moe")
_ADAPTER_ADVICE = (
    "vLLM needs --enable-lora, a --max-lora-rank of at least lora_rank, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and to see "
    "output_dir under the same path. `longstraw serve` needs an --adapter_dir that holds output_dir"
)
_RELOAD_ADVICE = (
    "To reload all weights, vLLM needs VLLM_SERVER_DEV_MODE=1, and to see output_dir under the same path. "
    "`longstraw serve` needs an --adapter_dir that holds output_dir"
)


@dataclass(frozen=True)
class Published:
    """One version of the weights, in a folder that the servers can read. No other has had its name or its folder."""

    folder: Path
    version: int
    is_adapter: bool

    @property
    def name(self) -> str:
        return self.folder.name


@dataclass(frozen=True)
class Description:
    """What `/v1/models` says."""

    model: str
    root: str | None  # the folder or the Hub id that it was loaded from
    max_model_len: int | None
    adapters: list[str]
    adapter_dir: str | None  # from which `longstraw serve` loads weights, or "" for none. vLLM does not say.


class Server:
    """Use it on one event loop. A failure that may pass raises `HttpError`, and a refusal `UserError`."""

    def __init__(self, url: str, config: LongStrawConfig, vocabulary: int) -> None:
        self.url = url.removesuffix("/v1")
        self._client = JsonClient(self.url, os.environ.get("VLLM_API_KEY"))
        self._config = config
        self._vocabulary = vocabulary
        self._model = ""  # the name of its base model
        self._loaded: set[str] = set()  # the names of the versions that it is taken to have
        self._tells_version = False  # of all its weights, which shows a restart
        self._reloads = 0
        self._shared = SharedWork()
        self.requests_under_way = 0

    async def describe(self) -> Description:
        reply = await self._request("/v1/models", seconds=_SHORT_REQUEST_SECONDS)
        try:
            base = next(card for card in reply["data"] if not card.get("parent"))
            adapters = [str(card["id"]) for card in reply["data"] if card.get("parent")]
            self._model = str(base["id"])
            length = int(base["max_model_len"]) if base.get("max_model_len") else None
        except (LookupError, TypeError, AttributeError, ValueError, StopIteration):
            raise UserError(f"{self.url}/v1/models lists no model. Is that a vLLM server?") from None
        return Description(self._model, str(base.get("root") or "") or None, length, adapters, base.get("adapter_dir"))

    async def complete(self, completion: Completion, weights: Published | None) -> list[Trajectory]:
        """Sample from `weights`, or with None from its base model."""
        if weights:
            await self.load(weights)
        reloads = self._reloads
        model = weights.name if weights and weights.is_adapter else self._model
        self.requests_under_way += 1
        try:
            reply = await self._while_alive("/v1/completions", completion.body(model))
        except HttpError as error:
            # After a restart it lacks an adapter, but has other weights under its base model's name.
            may_have_restarted = weights and not (weights.is_adapter or self._tells_version or error.status == 429)
            if error.status == 404 or may_have_restarted:
                self._loaded.clear()
            if error.is_transient or (error.status == 404 and weights):
                raise
            raise self._refusal(error) from None
        finally:
            self.requests_under_way -= 1
        if weights and not weights.is_adapter and self._tells_version:
            await self._require_version(weights, reloads)
        return completion.read(reply, model, self._vocabulary)

    async def load(self, weights: Published) -> None:
        async def give() -> None:
            await (self._load_adapter(weights) if weights.is_adapter else self._reload(weights))
            self._loaded.add(weights.name)

        if weights.name not in self._loaded:
            await self._shared(weights.name, give)

    async def unload(self, name: str) -> None:
        """Have it forget an adapter, if it has that and answers."""
        self._loaded.discard(name)
        with suppress(HttpError):
            await self._client.request("/v1/unload_lora_adapter", {"lora_name": name}, _SHORT_REQUEST_SECONDS)

    async def reset_prefix_cache(self) -> None:
        """Drop the keys and values of earlier weights, which it would otherwise go on using."""
        reply = await self._request("/reset_prefix_cache?reset_running_requests=true", {}, advice=_RELOAD_ADVICE)
        if isinstance(reply, dict) and reply.get("success") is False:
            raise HttpError(f"{self.url} could not empty its prefix cache")

    async def gives_raw_logprobs(self) -> bool:
        """Return whether its log-probabilities are from before the temperature, which then does not change them."""
        found = []
        for temperature in (2.0, 0.25):
            sampling = Sampling(max_new_tokens=1, temperature=temperature, top_k=1)
            body = Completion(np.arange(3, 11, dtype=np.int32), 1, 0, sampling).body(self._model)
            reply = await self._request("/v1/completions", body)
            try:
                found.append(float(reply["choices"][0]["logprobs"]["token_logprobs"][0]))
            except (LookupError, TypeError, ValueError):
                raise FaultyReply("has no log-probabilities") from None
        # After the filter, the one token that it leaves has the log-probability 0.
        return found[0] < 0 and abs(found[0] - found[1]) < 0.1

    async def close(self) -> None:
        await self._client.close()

    async def _reload(self, weights: Published) -> None:
        self._loaded.clear()
        self._reloads += 1
        reloading = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
        try:
            await self._request("/collective_rpc", reloading, advice=_RELOAD_ADVICE)
        except HttpError as error:  # vLLM answers 500 to a folder that it cannot see, too
            raise HttpError(f"{error}. {_RELOAD_ADVICE}", 500) if error.status == 500 else error from None
        await self.reset_prefix_cache()
        try:
            await self._client.request("/update_weight_version", {"new_version": weights.name}, _SHORT_REQUEST_SECONDS)
            self._tells_version = True
        except HttpError as error:
            if error.is_transient:
                raise
            self._tells_version = False

    async def _require_version(self, weights: Published, reloads: int) -> None:
        """Raise unless it has had these weights ever since it had been given weights so many times."""
        reply = await self._request("/weight_info", seconds=_SHORT_REQUEST_SECONDS)
        has_them = not isinstance(reply, dict) or reply.get("weight_version", weights.name) == weights.name
        if not has_them and reloads == self._reloads:
            self._loaded.clear()
        if not has_them or reloads != self._reloads:
            raise HttpError(f"{self.url} has lost this run's weights, to a restart or to another run")

    async def _load_adapter(self, weights: Published) -> None:
        loading: dict[str, Any] = {"lora_name": weights.name, "lora_path": str(weights.folder)}
        if read_json(weights.folder / ADAPTER_CONFIG).get("target_parameters"):  # PEFT's layout for fused experts
            loading["is_3d_lora_weight"] = True
        try:
            await self._while_alive("/v1/load_lora_adapter", loading)
        except HttpError as error:
            if error.status == 400 and "already" in str(error):
                return
            is_refused = error.status == 500 and any(words in str(error) for words in _REFUSALS)
            if error.is_transient and not is_refused:
                raise
            raise self._refusal(error, _ADAPTER_ADVICE) from None

    async def _request(self, route: str, body: Any = None, seconds: float | None = None, advice: str = "") -> Any:
        try:
            return await (self._client.request(route, body, seconds) if seconds else self._while_alive(route, body))
        except HttpError as error:
            if error.is_transient:
                raise
            raise self._refusal(error, advice) from None

    async def _while_alive(self, route: str, body: Any) -> Any:
        """Make a request that may rightly take hours, and give it up once the server no longer answers `/health`."""
        patience = max(_LEAST_SECONDS_BETWEEN_CHECKS, self._config.vllm_server_timeout / 2)
        request = asyncio.create_task(self._client.request(route, body, self._config.vllm_request_timeout))
        try:
            while not (await asyncio.wait([request], timeout=patience))[0]:
                try:
                    await self._shared("health", partial(self._client.request, "/health", seconds=patience))
                except HttpError as error:
                    if error.status is None and not request.done():
                        raise
            return request.result()
        finally:
            request.cancel()

    def _refusal(self, error: HttpError, advice: str = "") -> UserError:
        if error.status == 401:
            advice = "Set VLLM_API_KEY to the server's key"
        return UserError(f"{error}. {advice}." if advice else f"{error}.")
