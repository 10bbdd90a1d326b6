"""The web plumbing that the agents' endpoint and `longstraw serve` share."""

import asyncio
import json
import socket
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from longstraw.agents.endpoint.protocol import Refusal, Reply

Body = TypeVar("Body", bound=BaseModel)

# A long read takes longer than a client waits in silence. It would then ask again, and both would be answered.
SECONDS_BETWEEN_KEEP_ALIVES = 15.0
_IDLE_CONNECTION_SECONDS = 3600
_SECONDS_TO_STOP = 5


def bound_socket(host: str, port: int) -> socket.socket:
    """Return a socket that has its address, and does not listen yet."""
    # asyncio turns Nagle's delay off only for a socket that names its protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))  # so that a server can restart at once
        listener.bind((host, port))
    except BaseException:
        listener.close()
        raise
    return listener


class WebServer:
    """Serves the routes in a thread of its own, until it is closed. A route may raise `Refusal`."""

    def __init__(self, routes: Sequence[Route], listener: socket.socket) -> None:
        handlers = dict.fromkeys((Refusal, HTTPException, ClientDisconnect), _refuse)
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        )
        self._server = uvicorn.Server(config)
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="longstraw-endpoint", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(_SECONDS_TO_STOP)


def bearer_key(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


async def read_body(request: Request, kind: type[Body], most_bytes: int) -> Body:
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() and len(declared) < 20 else 0
    body = bytearray()
    if size <= most_bytes:
        async for part in request.stream():
            body += part
            if len(body) > most_bytes:
                break
    if max(size, len(body)) > most_bytes:
        raise Refusal(413, f"The body is over {most_bytes:,} bytes, which is more than the context holds.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = str(first["loc"][0]) if first["loc"] else "The body"
        raise Refusal(400, f"{where}: {first['msg']}.") from None


def replying(request: Request, ready: asyncio.Future[Any], reply: Callable[[], Reply], is_stream: bool) -> Response:
    """Send what a client skips until `ready` is done, and then the reply, or the `Refusal` that making it raises."""

    async def parts() -> AsyncIterator[str]:
        while not (await asyncio.wait([ready], timeout=SECONDS_BETWEEN_KEEP_ALIVES))[0]:
            yield ": waiting\n\n" if is_stream else " "
        if await request.is_disconnected():  # an agent never sees these responses, so they are no part of its episode
            return
        try:
            made = await run_in_threadpool(reply)
            events = list(made.chunks()) if is_stream else [made.whole()]
        except Refusal as refusal:
            events = [refusal.body]
        if is_stream:
            yield "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
        else:
            yield json.dumps(events[0])

    return StreamingResponse(parts(), media_type="text/event-stream" if is_stream else "application/json")


def _refuse(_request: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        error = Refusal(getattr(error, "status_code", 400), getattr(error, "detail", "The request was cut off."))
    return Response(json.dumps(error.body), error.status, media_type="application/json")
