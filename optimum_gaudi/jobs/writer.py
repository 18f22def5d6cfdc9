"""Writing behind the device's back."""

import threading
import time
from queue import Queue
from typing import Any

from ..data.utterance import Utterance
from .outputs import Output

_MOST_WAITING, _PAUSE_SECONDS = 1024, 0.05


class Writer:
    """A thread that writes, in order, all that has gathered since its last write. Leaving it writes the rest."""

    def __init__(self, output: Output) -> None:
        self._output, self._queue, self._is_closing = output, Queue[Any](_MOST_WAITING), threading.Event()
        self._thread, self._errors = threading.Thread(target=self._write, name="writer"), list[BaseException]()
        self.waited = 0.0
        """Seconds for which a slow disk has held up `put`."""

    def __enter__(self) -> "Writer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing.set()
        self._queue.put(None)
        self._thread.join()
        self._raise()

    def put(self, clip: Utterance, prepared: Any) -> None:
        self._raise()
        started = time.perf_counter() if self._queue.full() else None
        self._queue.put((clip, prepared))
        self.waited += time.perf_counter() - started if started else 0

    def _raise(self) -> None:
        if self._errors:
            raise self._errors[0]

    def _write(self) -> None:
        while True:
            items = [self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))]
            try:
                if items[0] and not self._errors:
                    self._output.write(list(filter(None, items)))
            except BaseException as error:
                self._errors.append(error)
            if items[-1] is None:
                return
            if self._queue.qsize() < _MOST_WAITING // 4:
                self._is_closing.wait(_PAUSE_SECONDS)
