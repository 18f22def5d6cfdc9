"""How much arithmetic a clip needs, and how much the device can do."""

import time
from typing import Any

import torch

from ...backends import Backend


def forward_flops(config: Any, samples: int) -> tuple[int, int]:
    """Of the matmuls and convolutions on one row: in the feature encoder, and after it."""
    frames, channels, convolutions = samples, 1, 0
    for width, kernel, stride in zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True):
        frames = max((frames - kernel) // stride + 1, 0)
        convolutions, channels = convolutions + frames * channels * kernel * width, width
    size, taps = config.hidden_size, config.num_conv_pos_embeddings * getattr(config, "conv_pos_kernel_size", 1)
    layer = 4 * size * size + 2 * size * config.intermediate_size + 2 * frames * size
    per_frame = size * (channels + taps * size // config.num_conv_pos_embedding_groups + config.vocab_size)
    return 2 * convolutions, 2 * frames * (per_frame + config.num_hidden_layers * layer)


def training_flops(config: Any, samples: int) -> int:
    """With a frozen feature encoder. Backward costs twice the forward pass."""
    frozen, trained = forward_flops(config, samples)
    return frozen + 3 * trained


def matmul_peak(backend: Backend, dtype: torch.dtype) -> float:
    """The best FLOP/s of a large square linear layer, by the backend's fastest kernel."""
    size = 2048 if backend.device.type == "cpu" else 8192
    size //= 8 if dtype == torch.bfloat16 and not backend.has_native_bf16() else 1  # Emulation can take minutes.
    layer = torch.nn.Linear(size, size, device=backend.device, dtype=dtype)
    rows, best = torch.randn(size, size, device=backend.device, dtype=dtype), float("inf")
    with torch.no_grad(), backend.keeping({}):
        for _ in range(6):
            started = time.perf_counter()
            result = backend.linear(rows, [layer])
            backend.synchronize()  # While `result` lives, or a lazy device would not compute it.
            best = min(best, time.perf_counter() - started)
            del result
    return 2 * size**3 / best
