"""Asking another server for JSON, and deciding whether and when to ask again."""

import json
import random
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tenacity import RetryCallState

if TYPE_CHECKING:
    import aiohttp

_FIRST_WAIT_SECONDS = 0.5
_MOST_RETRY_AFTER_SECONDS = 300
_CONNECT_SECONDS = 30
_SHOWN_CHARACTERS = 300
_JITTER = random.SystemRandom()  # a run saves the global generator's state, which no retry may change


class HttpError(Exception):
    """A request failed. `status` is None if no whole reply came."""

    def __init__(self, message: str, status: int | None = None, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (408, 429) or self.status >= 500


class JsonClient:
    """A client of one server, for use on one event loop. It follows no redirect, so its key goes nowhere else."""

    def __init__(self, base_url: str, key: str | None) -> None:
        self.base_url = base_url
        self._key = (key or "").strip()
        self._session: aiohttp.ClientSession | None = None

    async def request(self, route: str, body: Any = None, seconds: float | None = None) -> Any:
        """POST `body`, or GET if there is none. Return the reply's JSON, or None if it is other text."""
        import aiohttp

        url = self.base_url + route
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        method = "GET" if body is None else "POST"
        try:
            async with self._open().request(method, url, json=body, timeout=timeout, allow_redirects=False) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise HttpError(f"{url} gave no reply ({self._excerpt(str(error) or 'it took too long')})") from None
        try:
            parsed = json.loads(content)
        except (ValueError, RecursionError):
            parsed = None
        if reply.status != 200:
            reason = self._excerpt(_message_in(parsed) or content.decode(errors="replace"))
            after = reply.headers.get("Retry-After", "")
            retry_after = min(int(after[:9]), _MOST_RETRY_AFTER_SECONDS) if after.isdecimal() else 0
            raise HttpError(f"{url} answered {reply.status} ({reason})", reply.status, retry_after)
        return parsed

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _open(self) -> "aiohttp.ClientSession":
        import aiohttp

        if self._session is None:
            self._session = aiohttp.ClientSession(
                # A kept connection may be closed by the server just as it is used, which would look like a restart.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                trust_env=not is_loopback(urlsplit(self.base_url).hostname or ""),  # which names any proxy
            )
        return self._session

    def _excerpt(self, text: str) -> str:
        """Return a server's text for a message. Some quote the key that they refuse."""
        if self._key:
            text = text.replace(self._key, "<hidden>")
        return " ".join(text.split())[:_SHOWN_CHARACTERS]


def back_off(state: RetryCallState, most_seconds: float = 30.0) -> float:
    """Return how long to wait before another try: twice as long each time, or as long as the server has asked."""
    error = state.outcome.exception() if state.outcome else None
    seconds = min(most_seconds, _FIRST_WAIT_SECONDS * 2 ** min(state.attempt_number - 1, 16))
    return max(seconds * _JITTER.uniform(1, 1.5), error.retry_after if isinstance(error, HttpError) else 0)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _message_in(reply: Any) -> str | None:
    """Return the message of an error in OpenAI's form."""
    error = reply.get("error") if isinstance(reply, dict) else None
    return str(error.get("message") or "") if isinstance(error, dict) else None
