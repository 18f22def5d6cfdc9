"""E4M3 arithmetic as each generation of Gaudi does it, in plain PyTorch. A scale `s` is that of `x ≈ x8 * s`."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import AttentionKernel, Kernel

_SCORES_AT_A_TIME = 1 << 20


class Generation(NamedTuple):
    largest: float
    aligned_exponents: Sequence[int]
    """Scales that the hardware applies as a bias of the exponent, without multiplying."""

    def scale(self, maximum: float, headroom: float, aligned: bool) -> float:
        """The least power of two under which `headroom` times `maximum` fits, or the nearest aligned one."""
        exponent = math.ceil(math.log2(maximum * headroom / self.largest)) if maximum else 0
        if aligned:
            exponent = next((each for each in self.aligned_exponents if each >= exponent), self.aligned_exponents[-1])
        return 2.0**exponent


GENERATIONS = {"gaudi2": Generation(240.0, (-8, -4, 0, 4)), "gaudi3": Generation(448.0, range(-55, 8))}


class Fp8Kernels:
    """The emulation. E4M3 numbers are exact in bf16, and a power of two scales without rounding."""

    is_emulated = True
    has_attention = True

    def __init__(self, target: str) -> None:
        self.target, self.generation = target, GENERATIONS[target]

    def linear(self, weight: Tensor, input_scale: float, weight_scale: float) -> Kernel:
        """The product with `weight` `[N, K]`, in its input's dtype. It keeps today's weights."""
        rounded = self._rounded(weight, weight_scale) * (input_scale * weight_scale)
        return lambda hidden: F.linear(self._rounded(hidden, input_scale), rounded.to(hidden.dtype))

    def attention(self, scales: Sequence[float]) -> AttentionKernel:
        """`scales` are those of the query, the key, the value and the softmax's output."""

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
            output = torch.empty_like(query)
            query, key, value = (self._rounded(*pair) for pair in zip((query, key, value), scales, strict=False))
            if mask is not None:
                mask = (mask if mask.is_floating_point() else torch.where(mask, 0.0, -1e9)).expand(
                    *query.shape[:2], -1, -1
                )
            heads = max(_SCORES_AT_A_TIME // (query.shape[2] * key.shape[2]), 1)
            for row, first in product(range(len(query)), range(0, query.shape[1], heads)):
                part = row, slice(first, first + heads)
                scores = (query[part].float() * (scale * scales[0] * scales[1])) @ key[part].float().mT
                weights = (scores if mask is None else scores.add_(mask[part])).softmax(-1)
                output[part] = self._rounded(weights, scales[3], value.dtype) @ value[part] * (scales[3] * scales[2])
            return output

        return attend

    def _rounded(self, tensor: Tensor, scale: float, dtype: torch.dtype | None = None) -> Tensor:
        largest = self.generation.largest
        return (tensor * (1 / scale)).clamp_(-largest, largest).to(torch.float8_e4m3fn).to(dtype or tensor.dtype)
