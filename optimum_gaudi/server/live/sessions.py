"""All live sessions of a server: how many there may be, and their end when the server stops."""

from starlette.websockets import WebSocket

from ...inference.engine.core import Engine
from ...inference.pipelines.base import Recognizer
from ..errors import SOON, APIError
from ..metrics import Metrics
from ..settings import Settings
from .connection import Connection
from .session import Session


class Sessions:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics, self._is_closing = settings, metrics, False
        self._open = set[Connection]()
        metrics.sessions_open.set_function(self.__len__)

    def __len__(self) -> int:
        return len(self._open)

    async def serve(self, socket: WebSocket, pipeline: Recognizer, engine: Engine) -> None:
        if self._is_closing:
            raise APIError("The server is stopping. Connect to another.", status=503, headers=SOON)
        if len(self) >= self._settings.max_sessions:
            message = f"There are {len(self)} sessions already. Try again soon, or raise --max_sessions."
            raise APIError(message, status=429, code="rate_limit_exceeded", headers=SOON)
        self._open.add(connection := Connection(socket))
        try:
            offered = socket.scope.get("subprotocols") or [None]  # A browser that offers any must be given one.
            await socket.accept("realtime" if "realtime" in offered else offered[0])
            self._metrics.sessions.inc()
            session = Session(connection, pipeline, engine, self._metrics, self._settings)
            await session.run(socket.query_params.get("model"))
        finally:
            self._open.remove(connection)

    def finish(self) -> None:
        """Each takes no more audio, ends its open turn, and closes once it has sent all its transcripts."""
        self._is_closing = True
        for connection in self._open:
            connection.end_input()
