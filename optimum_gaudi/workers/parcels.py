"""Pickles between a process and its fork. Large arrays cross in shared memory, and inherited objects not at all."""

import io
import mmap
import os
import pickle
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

_BLOCK = 1 << 16
Parcel = tuple[bytes, list[tuple[int, int]]]
"""The pickle, and the first block and the size of each array that it lacks."""


class Inherited(dict[int, Any]):
    """Objects that both sides have, since they were there before the fork."""

    def __init__(self, objects: Iterable[object]) -> None:
        super().__init__((id(each), each) for each in objects)


class _Pickler(pickle.Pickler):
    inherited: Inherited

    def persistent_id(self, value: object) -> int | None:
        return id(value) if id(value) in self.inherited else None


class _Unpickler(pickle.Unpickler):
    inherited: Inherited

    def persistent_load(self, key: int) -> Any:
        return self.inherited[key]


class Arena:
    """For one direction. Make it before the fork.

    Its memory has no name, so it takes nothing of /dev/shm and goes with the last process. Only the pages in use count.
    The sender takes blocks, and they are free again when the receiver drops the array.
    """

    def __init__(self, size: int, inherited: Inherited) -> None:
        self._memory, self._taken, self._inherited = mmap.mmap(-1, size), mmap.mmap(-1, size // _BLOCK), inherited

    def pack(self, value: object, shares: bool) -> Parcel:
        """An array for which there is no room stays in the pickle, so nobody waits for memory."""
        places: list[tuple[int, int]] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            blocks = -(-(size := len(content := buffer.raw())) // _BLOCK)
            if size < _BLOCK // 2 or (first := self._taken.find(bytes(blocks), 0)) < 0:
                return True
            self._taken[first : first + blocks] = b"\1" * blocks
            self._memory[first * _BLOCK : first * _BLOCK + size] = content
            places.append((first, size))
            return False

        pickler = _Pickler(file := io.BytesIO(), 5, buffer_callback=stays_inside if shares else None)
        pickler.inherited = self._inherited
        pickler.dump(value)
        return file.getvalue(), places

    def unpack(self, parcel: Parcel) -> Any:
        unpickler = _Unpickler(io.BytesIO(parcel[0]), buffers=[self._view(*place) for place in parcel[1]])
        unpickler.inherited = self._inherited
        return unpickler.load()

    def _view(self, first: int, size: int) -> Any:
        view = np.frombuffer(self._memory, np.uint8, size, first * _BLOCK)
        weakref.finalize(view, self._free, first, -(-size // _BLOCK), os.getpid())
        return view

    def _free(self, first: int, blocks: int, receiver: int) -> None:
        if os.getpid() == receiver:  # A later fork has the view too.
            self._taken[first : first + blocks] = bytes(blocks)
