"""One worker: a fork of this process that carries out calls in order.

A fork needs no `__main__` guard, imports nothing, and shares what was loaded: weights, clips and a language model.
"""

import ctypes
import gc
import mmap
import os
import signal
import stat
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NoReturn

from ..errors import UsageError
from . import patience
from .parcels import Arena, Inherited, Parcel

BYTES_IN, BYTES_OUT = 64 << 20, 256 << 20
"""The most shared memory for a worker's arguments, and for its results."""
_REPLY_SECONDS = 0.02  # While it has work, replies gather for so long.
_PR_SET_PDEATHSIG = 1
# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. Or glibc hands each clip's arrays back, and pages them in again for the next.
_ALLOCATOR = {-1: 64 << 20, -3: 32 << 20}


class Process:
    def __init__(self, inherited: Inherited, initializer: Callable[[], object]) -> None:
        """It dies with the calling thread."""
        self.arguments, self.results = Arena(BYTES_IN, inherited), Arena(BYTES_OUT, inherited)
        self._begun = memoryview(mmap.mmap(-1, 8)).cast("q")
        self.connection, own = Pipe()
        with own:
            self.pid = os.fork()
            if not self.pid:
                self._live(own, initializer)

    @property
    def begun(self) -> int:
        """How many calls it has taken up."""
        return self._begun[0]

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def end(self) -> str:
        """Kills it if need be, and says how it ended."""
        code = 0
        self.kill()
        with suppress(ChildProcessError):  # A program that ignores SIGCHLD has none to wait for.
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.connection.close()
        if code == -signal.SIGALRM:
            return "hung"
        return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"crashed (exit status {code})"

    def _live(self, connection: Connection, initializer: Callable[[], object]) -> NoReturn:
        try:
            gc.freeze()  # The collector would copy every page that it visits, and finalise the parent's objects.
            (libc := ctypes.CDLL(None)).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for setting in _ALLOCATOR.items() if hasattr(libc, "mallopt") else ():
                libc.mallopt(*setting)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            _let_go_of_connections(but=connection.fileno())
            initializer()
            self._serve(connection)
        except Exception:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)

    def _serve(self, connection: Connection) -> None:
        inbox, replies, sent_at = SimpleQueue[tuple[Parcel, bool, float | None]](), list[Parcel](), 0.0

        def listen() -> None:
            """In a thread, so that the parent can always send."""
            with suppress(EOFError, OSError):
                while True:
                    for call in connection.recv():
                        inbox.put(call)
            os._exit(0)

        threading.Thread(target=listen, daemon=True).start()
        while True:
            parcel, shares, seconds = inbox.get()
            self._begun[0] += 1
            patience.begin(seconds)
            replies.append(self._answer(parcel, shares))
            patience.begin(None)
            if inbox.empty() or time.perf_counter() > sent_at + _REPLY_SECONDS:
                with suppress(OSError):  # The parent is gone, as the thread will find.
                    connection.send(replies)
                replies, sent_at = [], time.perf_counter()

    def _answer(self, parcel: Parcel, shares: bool) -> Parcel:
        try:
            function, *arguments = self.arguments.unpack(parcel)
            return self.results.pack(function(*arguments), shares)
        except Exception as error:
            return self.results.pack(self._portable(error), False)

    def _portable(self, error: Exception) -> Any:
        """A pickle has no traceback, so that of a fault which is not the user's goes into a note."""
        text = f"In a worker:\n{traceback.format_exc()}"
        if not isinstance(error, UsageError):
            vars(error)["__notes__"] = [text]
        with suppress(Exception):
            self.results.unpack(self.results.pack(error, False))
            return error
        return RuntimeError(text)


def _let_go_of_connections(but: int) -> None:
    """Or the other end would not see the parent close one. The numbers stay taken, as objects still hold them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if number > 2 and number != but and stat.S_IFMT(os.fstat(number).st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                os.dup2(nothing, number)
