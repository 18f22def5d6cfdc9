"""A server from its start to its end. HTTP has a thread of its own, and the caller's thread owns the device."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import uvicorn

from ..errors import UsageError, first_line
from ..inference.engine.core import Engine
from ..inference.pipelines.base import Recognizer
from ..log import logger
from ..models.silero import silero
from ..workers.cores import default_workers
from .live.connection import MOST_MESSAGE_BYTES
from .live.sessions import Sessions
from .routes import Routes
from .settings import Settings

# Longer than a balancer's usual 60 s, or it would send requests into connections that we are closing.
_KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    sessions: Sessions

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would close the WebSockets at once."""
        for server in self.servers:
            server.close()
        self.sessions.finish()
        while len(self.sessions) and not self.force_exit:
            await asyncio.sleep(0.05)
        await super().shutdown(sockets)


class Service:
    def __init__(self, settings: Settings) -> None:
        """Takes the port at once, so that a conflict shows before the model is loaded."""
        self.routes, self._socket = Routes(settings), _listen(settings.host, settings.port, settings.idle_seconds)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        # No access log: a client may put its key into the address.
        options: dict[str, Any] = {"lifespan": "off", "access_log": False, "log_level": "warning"}
        options |= {"ws": "websockets-sansio", "ws_max_size": MOST_MESSAGE_BYTES, "ws_per_message_deflate": False}
        options["ws_ping_timeout"] = None  # The answer of a client that is being slowed waits behind its audio.
        self._http = _Server(uvicorn.Config(self.routes.app, timeout_keep_alive=_KEEP_ALIVE_SECONDS, **options))
        self._http.sessions = self.routes.sessions
        self._has_ended = False

    def run(self, load: Callable[[], Recognizer]) -> None:
        """Until `stop`, or in the main thread until SIGTERM or SIGINT."""
        thread = threading.Thread(target=self._answer, name="http", daemon=True)
        thread.start()
        with ExitStack() as stack:
            stack.callback(thread.join)
            stack.callback(self.stop, at_once=True)
            if (pipeline := load()).measure is not None:
                raise UsageError("A server measures nothing for FP8. Unset QUANT_CONFIG, or give it the mode QUANTIZE.")
            stack.enter_context(lock := pipeline.runner.exclusive())
            pipeline.begin(None, is_online=True)
            silero()  # For live sessions, and before the workers are forked.
            workers = default_workers() if pipeline.workers is None else pipeline.workers
            engine = Engine(pipeline.batcher, lock, partial(pipeline.hosts, workers, ()), is_offline=False)
            stack.callback(engine.close)
            self.routes.metrics.watch(engine, pipeline.runner.backend.monitor)
            is_main = threading.current_thread() is threading.main_thread()
            for number in (signal.SIGTERM, signal.SIGINT) if is_main else ():
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            self.routes.pipeline, self.routes.engine = pipeline, engine
            logger.info("Ready at %s.", self.url)
            self._step_until_the_end(engine)

    def stop(self, at_once: bool = False) -> None:
        """Takes no more requests. Unless `at_once`, those that were accepted are finished."""
        self._http.should_exit = True
        self._http.force_exit |= at_once

    def _step_until_the_end(self, engine: Engine) -> None:
        requests = 0
        while not self._has_ended:
            try:
                has_worked = engine.step()
            except Exception as error:  # Such as a lack of memory. The next requests may fare better.
                has_worked, everyone = True, engine.scheduler.requests[:]
                logger.error("The device failed: %s.", first_line(error), exc_info=error)
                failure = RuntimeError(first_line(error))  # A 500, even where a command would blame its flags.
                for request in [request for request in everyone if request.running] or everyone:
                    engine.abort(request, failure)
            if requests != (requests := len(engine.scheduler.requests)):
                self.routes.metrics.ask_the_device()
            if not (has_worked or self._has_ended):
                engine.wait()

    def _on_signal(self, number: int, _: object) -> None:
        self.stop(at_once=number == signal.SIGINT and self._http.should_exit)

    def _answer(self) -> None:
        try:
            self._http.run([self._socket])
        finally:
            self._socket.close()
            self._has_ended = True
            if self.routes.is_ready:
                self.routes.engine.scheduler.changed.set()


def _listen(host: str, port: int, idle_seconds: float) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port} ({first_line(error)}). Choose another --host or --port."
        ) from error
    # Connections inherit it. Without it a reply's body waits 40 ms for the client to acknowledge its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Or a closed connection would wait for ever for a client that never reads.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * idle_seconds))
    return listener
