"""The bridge's graph wrappers, made safe to drop.

Freeing any graph silently ends the capture in progress, and each replay then repeats the capturing call's output.
So while a call may capture, the collector is off and all our graphs are held.
"""

import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .bridge import bridge

_CAPTURE = threading.RLock()  # The bridge has one capture flag for the whole process.
_ALIVE: "weakref.WeakSet[_Graphs]" = weakref.WeakSet()


class _Keyed(nn.Module):
    """What the bridge wraps. Its key for a graph holds the Python arguments, but before release 1.24 no dtype."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, args: tuple[Any, ...], key: str) -> Any:
        return self.module(*args)


class _Graphs:
    """Not a reference cycle, unlike the wrapper that it holds, so its graphs go when its owner does."""

    def __init__(self, module: nn.Module) -> None:
        self._wrapped: Any = _Keyed(module)
        with _CAPTURE:
            if _ALIVE:
                gc.collect()  # A dropped owner may be a cycle, and its memory is about to be needed.
            _ALIVE.add(self)

    def __call__(self, *args: Any) -> Any:
        with _no_graph_is_freed():
            try:
                return self._wrapped(args, _key_of(args))
            except BaseException as error:
                _end_failed_capture(error)
                raise

    def __del__(self) -> None:
        if not sys.is_finalizing():
            with _CAPTURE:
                self._free()

    def _free(self) -> None:
        del self._wrapped
        gc.collect()


class InferenceGraphs(_Graphs):
    def __init__(self, module: nn.Module, max_graphs: int, free_intermediates: bool) -> None:
        super().__init__(module)
        bridge("hpu").wrap_in_hpu_graph(self._wrapped, disable_tensor_cache=free_intermediates, max_graphs=max_graphs)

    def _free(self) -> None:
        self._wrapped.clear_cache()
        del self._wrapped.forward  # The cycle.


class TrainingGraphs(_Graphs):
    def __init__(
        self, module: nn.Module, max_graphs: int, restoring_random_state: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__(module)
        # A trainable parameter may be idle, as the SpecAugment embedding is with time masking off.
        bridge("hpu").ModuleCacher(max_graphs=max_graphs)(model=self._wrapped, inplace=True, allow_unused_input=True)
        self._max_graphs, self._restoring_random_state = max_graphs, restoring_random_state
        self._captured: set[str] = set()

    def __call__(self, *args: Any) -> Any:
        # Backward returns the graph's own buffers, which autograd would adopt as `.grad` and the
        # next replay overwrite. With a gradient already in place it adds them instead.
        for parameter in self._wrapped.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if (key := _key_of(args)) not in self._captured and len(self._captured) < self._max_graphs:
            # A capture runs the forward pass once more, which must not show: a resumed run captures at other steps.
            with self._restoring_random_state(), _restoring(list(self._wrapped.buffers())):
                super().__call__(*args)
            self._captured.add(key)
        return super().__call__(*args)


def _key_of(args: tuple[Any, ...]) -> str:
    return str([(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in tree_leaves(args)])


@contextmanager
def _no_graph_is_freed() -> Iterator[None]:
    with _CAPTURE:
        collecting = gc.isenabled()
        gc.disable()
        held = list(_ALIVE)
        try:
            yield
        finally:
            held.clear()
            if collecting:
                gc.enable()


def _end_failed_capture(error: BaseException) -> None:
    """The bridge leaves it open, and its graph in the traceback, from where it could be freed during the next one."""
    traceback.clear_frames(error.__traceback__)
    gc.collect()
    # Freeing that graph ends its capture, but only the end of a whole one ends a dry run.
    empty = bridge("hpu").HPUGraph()
    empty.capture_begin()
    empty.capture_end()


@contextmanager
def _restoring(buffers: list[Tensor]) -> Iterator[None]:
    saved = [buffer.clone() for buffer in buffers]
    yield
    for buffer, values in zip(buffers, saved, strict=True):
        buffer.copy_(values)
