"""Products with a fixed matrix whose entries lie near its diagonal, as those of filter banks and convolutions do."""

import torch
from torch import Tensor


class Banded:
    """Each group of columns is multiplied only by the rows in which it has entries."""

    def __init__(self, matrix: Tensor, groups: int) -> None:
        self._parts, self._width = [], matrix.shape[1]
        for columns in matrix.chunk(groups, 1):
            used = columns.any(1).nonzero().flatten().tolist() or [0]
            self._parts.append((rows := slice(used[0], used[-1] + 1), columns[rows].contiguous()))

    def times(self, left: Tensor) -> Tensor:
        """`left @ matrix`, without autograd."""
        product = left.new_empty(len(left), self._width)
        for (rows, part), columns in zip(self._parts, product.chunk(len(self._parts), 1), strict=True):
            torch.mm(left[:, rows], part, out=columns)
        return product
