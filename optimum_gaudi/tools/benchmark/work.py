"""How much arithmetic a clip needs, and how much the device can do."""

import time
from typing import Any

import torch

from ...backends import Backend
from ...backends.cpu import int8
from ...models.registry import port_for


def forward_flops(config: Any, samples: int) -> tuple[int, int]:
    """Of the matmuls and convolutions on one row: in the feature encoder, and after it."""
    return port_for(config, config.name_or_path, "ctc").head("ctc").count_flops(config, samples)


def training_flops(config: Any, samples: int) -> int:
    """With a frozen feature encoder. Backward costs twice the forward pass."""
    frozen, trained = forward_flops(config, samples)
    return frozen + 3 * trained


def matmul_peak(backend: Backend, dtype: torch.dtype) -> float:
    """The best FLOP/s of a large square linear layer, by the backend's fastest kernel."""
    size = 2048 if backend.device.type == "cpu" else 8192
    size //= 8 if dtype == torch.bfloat16 and not backend.has_native_bf16() else 1  # Emulation can take minutes.
    floats, best = torch.float32 if dtype == torch.int8 else dtype, float("inf")
    layer = torch.nn.Linear(size, size, device=backend.device, dtype=floats)
    rows: Any = torch.randn(size, size, device=backend.device, dtype=floats)
    with torch.no_grad():
        if dtype == torch.int8:
            kernel: Any = int8.Weights(layer.weight, None, int8.largest_pair() or 0).times
            rows = int8.symmetric(rows, rows)
        else:
            kernel = backend.kernels.for_inference(layer, False, dtype) or layer
        for _ in range(6):
            started = time.perf_counter()
            result = kernel(rows)
            backend.synchronize()  # While `result` lives, or a lazy device would not compute it.
            best = min(best, time.perf_counter() - started)
            del result
    return 2 * size**3 / best
