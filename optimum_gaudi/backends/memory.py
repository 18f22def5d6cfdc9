"""Running out of device memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import UsageError, first_line

# A card's for a tensor and for a recipe's scratch memory, and the CPU's.
_SIGNS = re.compile(r".*(PT_DEVMEM Allocation failed|workspace Allocation of size|Allocator: can't allocate memory).*")


class OutOfMemoryError(UsageError, torch.OutOfMemoryError):
    """Still torch's error with the device's own words, so that code which retries on it keeps working."""


@contextmanager
def explained_if_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise
    except RuntimeError as error:
        if not (sign := _SIGNS.search(str(error))) and not isinstance(error, torch.OutOfMemoryError):
            raise
        words = sign[0].strip(". ") if sign else first_line(error)
        raise OutOfMemoryError(f"The device ran out of memory ({words}). {remedy}") from error
