"""Running on a Gaudi card."""

import os
import socket
import time
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import UsageError
from ..base import Backend
from ..fp8 import GENERATIONS, Fp8Kernels
from ..monitor import Monitor
from .bridge import bridge
from .fp8 import HpuFp8Kernels
from .graphs import InferenceGraphs, TrainingGraphs
from .kernels import HpuKernels

# Under optimum-habana's names.
_MEMORY_COUNTERS = {
    "memory_allocated (GB)": "InUse",
    "max_memory_allocated (GB)": "MaxInUse",
    "total_memory_available (GB)": "Limit",
}


class HpuMonitor(Monitor):
    def counters(self) -> dict[str, float]:
        memory, metric = bridge("hpu").memory_stats(), bridge("hpu.metrics").metric_global
        counters = {name: round(memory[key] / 2**30, 2) for name, key in _MEMORY_COUNTERS.items()}
        for name, key in (("graph_compilations", "graph_compilation"), ("cpu_fallbacks", "cpu_fallback")):
            if (found := metric(key)) is not None:
                counters[name] = dict(found.stats())["TotalNumber"]
        return counters

    def describe_memory(self) -> str:
        memory = bridge("hpu").memory_stats()
        return "{:.2f} GB in use, peak {:.2f} of {:.0f}".format(*(memory[k] / 2**30 for k in _MEMORY_COUNTERS.values()))

    def reset_peak_memory(self) -> int:
        bridge("hpu").reset_peak_memory_stats()
        return bridge("hpu").memory_allocated()

    def peak_memory(self) -> int:
        return bridge("hpu").max_memory_allocated()

    def versions(self) -> dict[str, str]:
        return {each.name: each.version for each in distributions() if "habana" in each.name.lower()}

    def trace_writer(self, folder: Path) -> Callable[[Any], None]:
        def write(profile: Any) -> None:
            # torch's own handler passes the bridge's profiler an argument that it does not take.
            folder.mkdir(parents=True, exist_ok=True)
            name = f"{socket.gethostname()}_{os.getpid()}.{time.time_ns()}.pt.trace.json"
            profile.profiler.export_chrome_trace(str(folder / name))

        return write


class HpuBackend(Backend):
    monitor = HpuMonitor()
    needs_static_shapes = has_one_process = True

    def __init__(self, device_type: str) -> None:
        super().__init__(device_type)
        self._hpu, self._core, generation = bridge("hpu"), bridge("core"), bridge("hpu").get_device_name()
        self.lazy = bool(bridge("utils.internal").is_lazy())
        self.compiled_graphs_keep_random_state = not self.lazy
        self.name = f"HPU ({generation}, {'lazy' if self.lazy else 'eager'} mode)"
        self.kernels, self._generation = HpuKernels(generation == "GAUDI"), generation.lower()

    def has_native_bf16(self) -> bool:
        return True

    def fp8_kernels(self, target: str | None) -> Fp8Kernels:
        if self._generation not in GENERATIONS:
            raise UsageError(
                f"FP8 needs a Gaudi 2 or 3, and this card is a {self._generation.upper()}. "
                "Run in bfloat16, or add --device cpu to emulate it."
            )
        if target not in (None, self._generation):
            raise UsageError(
                f"--fp8_target is {target}, and this card is a {self._generation}. Drop it, or add --device cpu."
            )
        return HpuFp8Kernels(self._generation, self.lazy)

    def set_dynamic_shapes(self, enabled: bool) -> None:
        if self.lazy:
            (self._hpu.enable_dynamic_shape if enabled else self._hpu.disable_dynamic_shape)()

    def mark_step(self) -> None:
        if self.lazy:  # In eager mode the call only logs a warning.
            self._core.mark_step()

    def environments(self) -> list[dict[str, str]]:
        visible = os.environ.get("HLS_MODULE_ID") or os.environ.get("HABANA_VISIBLE_MODULES")
        names = visible.split(",") if visible else map(str, range(torch.get_device_module("hpu").device_count()))
        return [{"HLS_MODULE_ID": name.strip()} for name in names]

    def synchronize(self) -> None:
        self.mark_step()
        self._hpu.synchronize()

    def compiled(self, module: nn.Module) -> Callable[..., Any]:
        compiled = torch.compile(module, backend="hpu_backend", dynamic=False)
        # By default the compiler gives up after 8 shapes, counted over every model in the process.
        limit = torch._dynamo.config.accumulated_cache_size_limit

        def run(*args: Any) -> Any:
            # It would also stop at any mention of an LSTM, of which a transducer only reads the weights.
            with torch._dynamo.config.patch(cache_size_limit=limit, allow_rnn=True):
                return compiled(*args)

        return run

    def training_graphs(self, module: nn.Module, max_graphs: int) -> Callable[..., Any]:
        return TrainingGraphs(module, max_graphs, self.restoring_random_state)

    def inference_graphs(self, module: nn.Module, max_graphs: int, free_intermediates: bool) -> Callable[..., Any]:
        return InferenceGraphs(module, max_graphs, free_intermediates)
