"""What every request passes before its body is read: access and the limits. It also ends one whose client has left."""

import asyncio
import hashlib
import hmac
import time
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import SOON, APIError
from .metrics import Metrics
from .settings import Settings
from .sites import check_host, check_origin

_OPEN_PATHS = ("/health", "/metrics")
_CLIENT_LEFT, _KEY_PROTOCOL = 499, "openai-insecure-api-key."


class AdmissionMiddleware:
    """A route finds an `AsyncExitStack` in `request.state.at_the_end`."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics, is_ready: Callable[[], bool]) -> None:
        self._app, self._settings, self._metrics, self._is_ready = app, settings, metrics, is_ready
        self._accepted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await self._admit_session(scope, receive, send)
        exchange, is_work = _Exchange(receive, send, self._settings), scope["method"] == "POST"
        try:
            self._check_access(Headers(scope=scope), scope["path"])
            if is_work:
                await self._admit(scope, exchange)
            else:
                await self._app(scope, receive, exchange.send)
        except Exception as error:
            if exchange.status is None:
                await APIError.of(error).response()(scope, receive, exchange.send)
            error.__traceback__ = error.__context__ = None  # Its frames hold it in turn, and with it the upload.
        if is_work:
            status = exchange.status if exchange.is_answered else _CLIENT_LEFT
            self._metrics.requests.labels(status).inc()
            if status == 200:
                self._metrics.latency.observe(time.perf_counter() - exchange.started)

    async def _admit_session(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A refusal is the answer to the handshake. Browsers can set no header, and name the key as a subprotocol."""
        offered = (each.removeprefix(_KEY_PROTOCOL) for each in scope["subprotocols"] if each.startswith(_KEY_PROTOCOL))
        try:
            self._check_access(Headers(scope=scope), "a WebSocket", next(offered, None))
            self._check_readiness()
            await self._app(scope, receive, send)
        except APIError as error:
            await error.response()(scope, receive, send)

    def _check_readiness(self) -> None:
        if not self._is_ready():
            raise APIError("The model is warming up. Try again when /health gives 200.", status=503, headers=SOON)

    def _check_access(self, headers: Headers, path: str, offered: str | None = None) -> None:
        """The key opens the server to anyone, under any name. Any site may link to the page."""
        if (key := self._settings.api_key) is None:
            check_host(headers, self._settings)
        elif _has_key(f"Bearer {offered}" if offered else headers.get("authorization", ""), key):
            return
        if path == "/":
            return
        check_origin(headers, self._settings)
        if key is not None and path not in _OPEN_PATHS:
            message = "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY'."
            raise APIError(message, status=401, code="invalid_api_key", headers={"www-authenticate": "Bearer"})

    async def _admit(self, scope: Scope, exchange: "_Exchange") -> None:
        exchange.check_size(int(Headers(scope=scope).get("content-length", 0)))
        self._check_readiness()
        if self._accepted >= self._settings.max_queue:
            message = f"The queue is full, with {self._accepted} requests. Try again soon, or raise --max_queue."
            raise APIError(message, status=429, code="rate_limit_exceeded", headers=SOON)
        async with AsyncExitStack() as at_the_end:
            self._accepted += 1
            scope.setdefault("state", {})["at_the_end"] = at_the_end
            route = asyncio.ensure_future(self._app(scope, exchange.receive, exchange.send))
            watch = asyncio.ensure_future(exchange.until_the_client_leaves())
            try:
                await asyncio.wait([route, watch], return_when=asyncio.FIRST_COMPLETED)
                if exchange.is_answered or route.done():
                    await route
            finally:
                self._accepted -= 1
                route.cancel()
                watch.cancel()
                await asyncio.gather(route, watch, return_exceptions=True)


def _has_key(authorization: str, key: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    # Digests, so that not even the key's length shows.
    digests = (hashlib.sha256(each.encode()).digest() for each in (given.strip(), key))
    return hmac.compare_digest(*digests) and scheme.lower() == "bearer"


class _Exchange:
    def __init__(self, receive: Receive, send: Send, settings: Settings) -> None:
        self._receive, self._send, self._settings = receive, send, settings
        self.started, self.is_answered = time.perf_counter(), False
        self.status: int | None = None
        self._size, self._upload_ended, self._has_left = 0, asyncio.Event(), False

    def check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_upload_mb) * 2**20:
            message = f"The request is larger than {limit:g} MB. Compress the audio, or raise --max_upload_mb."
            raise APIError(message, "file", 413)

    async def receive(self) -> Message:
        if not self._upload_ended.is_set():
            try:
                message = await asyncio.wait_for(self._receive(), self._settings.idle_seconds)
            except asyncio.TimeoutError:
                raise APIError("The upload stalled. Send it again.", status=408) from None
            self._size += len(message.get("body", b""))
            self.check_size(self._size)
            self._has_left = message["type"] == "http.disconnect"
            if not message.get("more_body"):
                self._upload_ended.set()
            if not self._has_left:
                return message
        return await asyncio.Future()  # The route is cancelled when its client leaves.

    async def until_the_client_leaves(self) -> None:
        await self._upload_ended.wait()
        while not self._has_left:
            self._has_left = (await self._receive())["type"] == "http.disconnect"

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            MutableHeaders(scope=message).update(
                {"x-request-id": uuid.uuid4().hex, "x-content-type-options": "nosniff"}
            )
        elif not message.get("more_body"):
            self.is_answered = True
        await asyncio.wait_for(self._send(message), self._settings.idle_seconds)
