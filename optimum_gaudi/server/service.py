"""A server from its start to its end. HTTP has a thread of its own, and the caller's thread owns the device."""

import signal
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import uvicorn

from ..errors import UsageError, first_line
from ..inference.ctc.engine import CTCEngine
from ..inference.ctc.line import CTCLine
from ..inference.options import DecodingOptions
from ..inference.whisper.engine import WhisperEngine
from ..inference.whisper.line import WhisperLine
from ..log import logger
from .routes import Routes
from .settings import Settings
from .worker import Worker

_LINES: dict[type, Any] = {CTCEngine: CTCLine, WhisperEngine: WhisperLine}
# Longer than a balancer's usual 60 s, or it would send requests into connections that we are closing.
_KEEP_ALIVE_SECONDS = 75


class Service:
    def __init__(self, settings: Settings, defaults: DecodingOptions) -> None:
        """Takes the port at once, so that a conflict shows before the model is loaded."""
        self.routes, self._socket = Routes(settings, defaults), _listen(settings.host, settings.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        # No access log: a client may put its key into the address.
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "access_log": False, "log_level": "warning"}
        self._http = uvicorn.Server(uvicorn.Config(self.routes.app, timeout_keep_alive=_KEEP_ALIVE_SECONDS, **options))

    def run(self, load: Callable[[], Any]) -> None:
        """Until `stop`, or in the main thread until SIGTERM or SIGINT. `load` gives the engine."""
        thread = threading.Thread(target=self._answer, name="http", daemon=True)
        thread.start()
        with ExitStack() as stack:
            stack.callback(thread.join)
            stack.callback(self.stop, at_once=True)
            engine = load()
            if engine.measure is not None:
                raise UsageError("A server measures nothing for FP8. Unset QUANT_CONFIG, or give it the mode QUANTIZE.")
            stack.enter_context(engine.runner.exclusive())
            engine.runner.model.eval()
            (line := _LINES[type(engine)](engine)).warm_up()
            self.routes.metrics.watch(line.counts, engine.runner.backend.monitor)
            for number in (
                (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
            ):
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            self.routes.worker = Worker(line, self.routes.metrics)
            logger.info("Ready at %s.", self.url)
            if thread.is_alive():
                self.routes.worker.run()

    def stop(self, at_once: bool = False) -> None:
        """Takes no more requests. Unless `at_once`, those that were accepted are finished."""
        self._http.should_exit = True
        self._http.force_exit |= at_once

    def _on_signal(self, number: int, _: object) -> None:
        self.stop(at_once=number == signal.SIGINT and self._http.should_exit)

    def _answer(self) -> None:
        try:
            self._http.run([self._socket])
        finally:
            self._socket.close()
            if self.routes.is_ready:
                self.routes.worker.stop()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port} ({first_line(error)}). Choose another --host or --port."
        ) from error
    # Connections inherit it. Without it a reply's body waits 40 ms for the client to acknowledge its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
