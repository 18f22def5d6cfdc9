"""What a device can tell about itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


class Monitor:
    def counters(self) -> dict[str, float]:
        """Memory, compilations and CPU fallbacks so far, where the device counts them."""
        return {}

    def describe_memory(self) -> str:
        return "memory is not counted"

    def describe_hardware(self) -> str | None:
        return None

    def reset_peak_memory(self) -> int:
        """Start `peak_memory` afresh where that is possible. Returns the bytes that it starts from."""
        return 0

    def peak_memory(self) -> int:
        return 0

    def versions(self) -> dict[str, str]:
        """The versions of the device's own software."""
        return {}

    def trace_writer(self, folder: Path) -> Callable[[Any], None]:
        """A profiler's `on_trace_ready`."""
        return torch.profiler.tensorboard_trace_handler(str(folder))
