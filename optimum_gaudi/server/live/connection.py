"""A session's WebSocket: events in and out, each within a bounded buffer."""

import asyncio
import base64
import json
import time
import uuid
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.websockets import WebSocket, WebSocketDisconnect

from ..errors import APIError

MOST_MESSAGE_BYTES = 21 << 20
"""OpenAI takes 15 MiB of audio in one, which base64 makes a third larger."""
APPEND = "input_audio_buffer.append"
NORMAL, POLICY, FAILED, RESTART = 1000, 1008, 1011, 1012
_MOST_UNREAD_BYTES, _MOST_UNSENT_BYTES, _BYTES_PER_EVENT, _FAREWELL_SECONDS = 1 << 20, 4 << 20, 1024, 5


class Event(NamedTuple):
    type: str
    body: Any
    """For audio, its bytes. For a message that is no event, an APIError."""
    id: str | None
    arrived: float
    size: int


class ClosedError(Exception):
    def __init__(self, code: int, error: APIError | None = None) -> None:
        self.code, self.error = code, error


class Connection:
    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._unread, self._unsent = socket, deque[Event](), deque[str]()
        self._unread_bytes = self._unsent_bytes = 0
        self._has_input, self._has_room, self._has_output = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._is_ending, self.heard_at = False, time.perf_counter()

    async def receive(self) -> None:
        """Until the client leaves. While too much is unread the socket is not read, which slows the client."""
        while (message := await self._socket.receive())["type"] != "websocket.disconnect":
            self.heard_at = time.perf_counter()
            if not self._is_ending:
                self._unread.append(event := _parsed(message.get("text"), self.heard_at))
                self._unread_bytes += event.size
                self._has_input.set()
            while self._unread_bytes > _MOST_UNREAD_BYTES:
                self._has_room.clear()
                await self._has_room.wait()

    async def next(self) -> Event | None:
        """All audio that has come in a row is one event. None once the input has been ended, and all of it is read."""
        while not self._unread:
            if self._is_ending:
                return None
            self._has_input.clear()
            await self._has_input.wait()
        events = [self._unread.popleft()]
        while events[0].type == APPEND and self._unread and self._unread[0].type == APPEND:
            events.append(self._unread.popleft())
        self._unread_bytes -= sum(event.size for event in events)
        self._has_room.set()
        return events[-1]._replace(body=b"".join(each.body for each in events)) if len(events) > 1 else events[0]

    def end_input(self) -> None:
        self._is_ending = True
        self._has_input.set()

    def send(self, type: str, **fields: Any) -> None:
        self._unsent.append(text := json.dumps({"type": type, "event_id": new_id("event"), **fields}))
        self._unsent_bytes += len(text)
        self._has_output.set()
        if self._unsent_bytes > _MOST_UNSENT_BYTES + len(text):
            message = f"{_MOST_UNSENT_BYTES >> 20} MB of events have not been read. Read them while you send."
            raise ClosedError(POLICY, APIError(message, code="slow_reader"))

    def send_error(self, error: APIError, event_id: str | None = None) -> None:
        self.send("error", error=error.body()["error"] | {"event_id": event_id})

    async def transmit(self) -> None:
        """Until the client leaves."""
        with suppress(WebSocketDisconnect, RuntimeError, OSError):
            while True:
                await self._flush()
                self._has_output.clear()
                await self._has_output.wait()

    async def close(self, code: int, error: APIError | None) -> None:
        """After what is unsent, if the client still takes that."""

        async def farewell() -> None:
            await self._flush()
            await self._socket.close(code, (error and error.code) or "")

        if error:
            with suppress(ClosedError):
                self.send_error(error)
        with suppress(WebSocketDisconnect, RuntimeError, OSError, asyncio.TimeoutError):
            await asyncio.wait_for(farewell(), _FAREWELL_SECONDS)

    async def _flush(self) -> None:
        while self._unsent:
            await self._socket.send_text(self._unsent[0])
            self._unsent_bytes -= len(self._unsent.popleft())


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


def _parsed(text: str | None, arrived: float) -> Event:
    id, size = None, len(text or "") + _BYTES_PER_EVENT
    try:
        try:
            event = json.loads(text or "")
            type, id = event["type"], event.get("event_id")
        except (ValueError, KeyError, TypeError, RecursionError):
            raise APIError('Send each event as a text message of JSON, with a "type".', code="invalid_event") from None
        id = id[:512] if isinstance(id, str) else None
        return Event(str(type), _audio_in(event) if type == APPEND else event, id, arrived, size)
    except APIError as error:
        return Event("error", error.with_traceback(None), id, arrived, size)


def _audio_in(event: dict[str, Any]) -> bytes:
    try:
        return base64.b64decode(event["audio"], validate=True)
    except (ValueError, KeyError, TypeError):
        raise APIError("audio is not base64. Send the raw samples so.", "audio", code="invalid_value") from None
