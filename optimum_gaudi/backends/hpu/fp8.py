"""The bridge's FP8 cast, product and attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..fp8 import Fp8Kernels
from ..kernels import AttentionKernel, Kernel
from .bridge import find_kernel
from .kernels import fused_mask


class HpuFp8Kernels(Fp8Kernels):
    is_emulated = False

    def __init__(self, target: str, lazy: bool) -> None:
        super().__init__(target)
        self._lazy = lazy
        self._fused_sdpa: Any = find_kernel("kernels", "fp8_fused_sdpa")
        self.has_attention = self._fused_sdpa is not None

    def linear(self, weight: Tensor, input_scale: float, weight_scale: float) -> Kernel:
        scales = _Scales([1 / input_scale, input_scale, weight_scale, 1 / weight_scale], self._lazy)
        narrow = _cast(weight, scales.for_this_call()[3])

        def multiply(hidden: Tensor) -> Tensor:
            inverse, of_input, of_weight, _ = scales.for_this_call()
            factors = _cast(hidden, inverse), False, narrow, True
            return torch.ops.hpu.fp8_gemm_v2(*factors, None, hidden.dtype, of_input, of_weight, None, False)

        return multiply

    def attention(self, scales: Sequence[float]) -> AttentionKernel:
        inverses = _Scales([1 / scale for scale in scales[:3]], self._lazy)
        # Tensors in every mode. The overload for floats also needs an output scale, and cannot be compiled.
        of_query, of_key, of_value, of_weights, inverse_of_weights = (
            torch.tensor([each], dtype=torch.float32).to("hpu") for each in (*scales, 1 / scales[3])
        )

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
            output, _, _ = self._fused_sdpa(
                *(_cast(*pair) for pair in zip((query, key, value), inverses.for_this_call(), strict=True)),
                attn_mask=None if mask is None else fused_mask(mask, len(query), torch.bfloat16),
                scale=scale,
                d_scale_q=of_query,
                d_scale_k=of_key,
                d_scale_v=of_value,
                q_scale_s=inverse_of_weights,
                d_scale_s=of_weights,
                recompute=True,  # Without it the bridge is wrong wherever attention is not causal.
            )
            return output.to(query.dtype)

        return attend


class _Scales:
    """Floats become constants of a recipe, so that aligned ones cost nothing. Plain eager mode takes only tensors."""

    def __init__(self, values: list[float], lazy: bool) -> None:
        self._floats = values
        self._tensors = None if lazy else [torch.tensor(value).to("hpu") for value in values]

    def for_this_call(self) -> Sequence[Any]:
        return self._floats if self._tensors is None or torch.compiler.is_compiling() else self._tensors


def _cast(tensor: Tensor, inverse_scale: Any) -> Tensor:
    """It saturates at the generation's largest number."""
    return torch.ops.hpu.cast_to_fp8_v2(tensor, inverse_scale, False, False, torch.float8_e4m3fn)[0]
