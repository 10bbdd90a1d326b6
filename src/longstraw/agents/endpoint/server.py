"""The endpoint's web server. It listens on loopback, and each request needs the key of an episode under way."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from longstraw.agents.endpoint.http import WebServer, bearer_key, bound_socket, read_body, replying
from longstraw.agents.endpoint.protocol import BaseRequest, ChatRequest, CompletionRequest, Refusal
from longstraw.agents.endpoint.session import MODEL_NAME, Session


class Endpoint:
    """Serves in a thread of its own, so that an agent which blocks its event loop cannot block its replies."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}  # by key
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/chat/completions", partial(self._complete, ChatRequest), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, CompletionRequest), methods=["POST"]),
        ]
        self._server = WebServer(routes, bound_socket("127.0.0.1", 0))
        self.base_url = f"{self._server.url}/v1"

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
        self._server.close()

    def _session_of(self, request: Request) -> Session:
        session = self._sessions.get(bearer_key(request))
        if session is None:
            raise Refusal(401, "The API key is not that of an episode which is under way.", "invalid_api_key")
        return session

    async def _models(self, request: Request) -> Response:
        model = {"id": MODEL_NAME, "object": "model", "created": 0, "owned_by": "longstraw"}
        length = self._session_of(request).max_model_len
        return JSONResponse({"object": "list", "data": [{**model, "max_model_len": length}]})

    async def _complete(self, kind: type[BaseRequest], request: Request) -> Response:
        session = self._session_of(request)
        try:
            parsed = await read_body(request, kind, session.most_body_bytes)
        except Refusal as refusal:
            if refusal.status == 413:
                session.note_outgrown()
            raise
        pending = await run_in_threadpool(session.begin, parsed)
        ready = asyncio.gather(*(asyncio.wrap_future(call.response) for call in pending.calls), return_exceptions=True)
        return replying(request, ready, pending.reply, bool(parsed.stream))
