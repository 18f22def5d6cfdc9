"""Messages between two processes of a torch.distributed job. A lost peer is an error, and never a hang."""

import threading
from datetime import timedelta
from enum import Enum
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from ..errors import first_line
from ..log import logger

SILENCE = timedelta(minutes=10)
"""A process that dies shows at once, but a machine that vanishes only by this much silence."""
_HEARTBEAT_SECONDS = 10
_CPU = torch.device("cpu")


class Signal(Enum):
    ALIVE, END = range(2)


class Link:
    """Two threads carry the messages, so neither side waits for the other's model."""

    def __init__(self, peer: int) -> None:
        self.peer, self.has_ended, self.is_lost = peer, False, False
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        """Its last message is `Signal.END`."""
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._send, self._receive)]
        for thread in self._threads:
            thread.start()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        self._outbox.put(Signal.END)
        for thread in self._threads:
            thread.join()

    def _send(self) -> None:
        message = None
        while message is not Signal.END:
            try:
                message = self._outbox.get(timeout=_HEARTBEAT_SECONDS)
            except Empty:
                message = Signal.ALIVE
            try:
                dist.send_object_list([message], self.peer, device=_CPU)
            except RuntimeError:
                return  # The receiving thread reports it.

    def _receive(self) -> None:
        box: list[Any] = [None]
        try:
            while box[0] is not Signal.END:
                dist.recv_object_list(box, self.peer, device=_CPU)
                if not isinstance(box[0], Signal):
                    self.inbox.put(box[0])
        except Exception as error:
            # Now, because torchrun is about to end this process too.
            logger.error("Process %d of this job was lost (%s).", self.peer, first_line(error).rpartition("] ")[2][:90])
            self.is_lost = True
        self.has_ended = True
        self.inbox.put(Signal.END)
        self._outbox.put(Signal.END)
