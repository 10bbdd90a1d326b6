"""The endpoint's web server. It listens on loopback, and each request needs the key of an episode under way."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from longstraw.agents.endpoint.protocol import BaseRequest, ChatRequest, CompletionRequest, Refusal
from longstraw.agents.endpoint.session import MODEL_NAME, Pending, Session
from longstraw.agents.live import EpisodeEnded

# A long read takes longer than a client waits in silence. It would then ask again, and both responses would be trained.
_SECONDS_BETWEEN_KEEP_ALIVES = 15.0
_IDLE_CONNECTION_SECONDS = 3600
_SECONDS_TO_STOP = 5


class Endpoint:
    """Serves in a thread of its own, so that an agent which blocks its event loop cannot block its replies."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}  # by key
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/chat/completions", partial(self._complete, ChatRequest), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, CompletionRequest), methods=["POST"]),
        ]
        handlers = dict.fromkeys((Refusal, HTTPException, ClientDisconnect), _refuse)
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        )
        self._server = uvicorn.Server(config)
        # asyncio turns Nagle's delay off only for a socket that names its protocol.
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen(config.backlog)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="longstraw-endpoint", daemon=True
        )
        self._thread.start()

    @contextmanager
    def opened(self, session: Session) -> Iterator[str]:
        """Yield a new key, which reaches `session` during the block."""
        key = f"sk-{secrets.token_hex(24)}"  # in this form, a run's log hides it
        self._sessions[key] = session
        try:
            yield key
        finally:
            del self._sessions[key]

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(_SECONDS_TO_STOP)

    def _session_of(self, request: Request) -> Session:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        session = self._sessions.get(key.strip()) if scheme.lower() == "bearer" else None
        if session is None:
            raise Refusal(401, "The API key is not that of an episode which is under way.", "invalid_api_key")
        return session

    async def _models(self, request: Request) -> Response:
        model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "longstraw"}
        length = self._session_of(request).max_model_len
        return JSONResponse({"object": "list", "data": [{**model, "max_model_len": length}]})

    async def _complete(self, kind: type[BaseRequest], request: Request) -> Response:
        session = self._session_of(request)
        parsed = _parsed(kind, await _body(request, session))
        pending = await run_in_threadpool(session.begin, parsed)
        if parsed.stream:
            return StreamingResponse(_reply(request, pending, is_stream=True), media_type="text/event-stream")
        return StreamingResponse(_reply(request, pending, is_stream=False), media_type="application/json")


async def _body(request: Request, session: Session) -> bytes:
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() and len(declared) < 20 else 0
    body = bytearray()
    if size <= session.most_body_bytes:
        async for part in request.stream():
            body += part
            if len(body) > session.most_body_bytes:
                break
    if max(size, len(body)) > session.most_body_bytes:
        session.note_outgrown()
        raise Refusal(413, f"The body is over {session.most_body_bytes:,} bytes, which is more than the context holds.")
    return bytes(body)


def _parsed(kind: type[BaseRequest], body: bytes) -> BaseRequest:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = str(first["loc"][0]) if first["loc"] else "The body"
        raise Refusal(400, f"{where}: {first['msg']}.") from None


async def _reply(request: Request, pending: Pending, is_stream: bool) -> AsyncIterator[str]:
    """Yield what a client skips until the calls have ended, and then the reply."""
    responses = asyncio.gather(*(asyncio.wrap_future(call.response) for call in pending.calls), return_exceptions=True)
    while not (await asyncio.wait([responses], timeout=_SECONDS_BETWEEN_KEEP_ALIVES))[0]:
        yield ": waiting\n\n" if is_stream else " "
    if await request.is_disconnected():  # the agent never sees these responses, so they are no part of its episode
        return
    try:
        reply = await run_in_threadpool(pending.reply)
        events = list(reply.chunks()) if is_stream else [reply.whole()]
    except EpisodeEnded:
        events = [Refusal(401, "This key's episode has ended.", "invalid_api_key").body]
    if is_stream:
        yield "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    else:
        yield json.dumps(events[0])


def _refuse(_request: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        error = Refusal(getattr(error, "status_code", 400), getattr(error, "detail", "The request was cut off."))
    return Response(json.dumps(error.body), error.status, media_type="application/json")
