"""Running out of device memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import UsageError, first_line

_SIGNS = ("PT_DEVMEM Allocation failed", "DefaultCPUAllocator: can't allocate memory")


class OutOfMemoryError(UsageError, torch.OutOfMemoryError):
    """Still torch's error with the device's own words, so that code which retries on it keeps working."""


@contextmanager
def explained_if_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not any(sign in str(error) for sign in _SIGNS):
            raise
        raise OutOfMemoryError(f"The device ran out of memory ({first_line(error)}). {remedy}") from error
