"""The contenders in transcription."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCTC

from ...backends import select_backend
from ...backends.cpu.int8 import largest_pair
from ...inference.transcriber import Transcriber
from .peer import Peer
from .runtimes import OnnxRuntime, OpenVino
from .workload import PADDED, PADDED_SECONDS, RATE, Contender, Workload

_STOCK_BATCHES, _STOCK_BATCHES_ON_A_GPU = (1, 8), (8, 32)


class Ours(Contender):
    def __init__(self, workload: Workload, dtype: str, cuda_graphs: bool = False) -> None:
        options, self._clips = workload.options, workload.clips
        self._pipeline = Transcriber.from_pretrained(
            options.model,
            device=options.device,
            dtype=dtype,
            cuda_graphs=cuda_graphs,
            language=options.language,
            workers=options.workers,
        )._pipeline

    def run(self) -> list[str]:
        """The longest first, as the peers get them, so that no core is left with one at the end."""
        clips = sorted(self._clips, key=lambda clip: -clip.duration)
        texts = dict(zip(map(id, clips), self._pipeline.run(clips), strict=True))
        return [getattr(texts[id(clip)], "text", "") for clip in self._clips]


class Stock(Peer):
    load_model: Any = AutoModelForCTC.from_pretrained

    def __init__(self, workload: Workload, dtype: str) -> None:
        super().__init__(workload)
        options = workload.options
        self._model = self.load_model(options.model).to(options.device, getattr(torch, dtype))
        select_backend(options.device).forbid_tf32()  # As for ours.

    def warm_up(self) -> str:
        seconds, sizes = {}, _STOCK_BATCHES_ON_A_GPU if self._model.device.type == "cuda" else _STOCK_BATCHES
        for self.rows in sizes:
            seconds[self.rows] = self.second_pass()
        self.rows = min(seconds, key=seconds.__getitem__)
        return f"batches of {self.rows}, the faster of {' and '.join(map(str, sizes))}"

    @torch.no_grad()
    def _predict(self, inputs: dict[str, Any]) -> Any:
        tensors = {name: torch.from_numpy(array).to(self._model.device) for name, array in inputs.items()}
        tensors["input_values"] = tensors["input_values"].to(self._model.dtype)
        return self._model(**tensors).logits.argmax(-1).cpu()


class _StockPadded(Stock):
    def __init__(self, workload: Workload, dtype: str) -> None:
        super().__init__(workload, dtype)
        self.rows, self.padding = workload.options.batch_size, PADDED

    def warm_up(self) -> str:
        self._predict({"input_values": np.zeros((self.rows, PADDED_SECONDS * RATE), np.float32)})
        return f"batches of {self.rows}"


OURS: dict[str, Callable[[Workload], Contender]] = {
    "optimum_gaudi int8": partial(Ours, dtype="int8"),
    "optimum_gaudi bf16": partial(Ours, dtype="bfloat16"),
    "optimum_gaudi bf16, CUDA graphs": partial(Ours, dtype="bfloat16", cuda_graphs=True),
    "optimum_gaudi fp32": partial(Ours, dtype="float32"),
}
CONTENDERS: dict[str, Callable[[Workload], Contender]] = OURS | {
    "stock bf16": partial(Stock, dtype="bfloat16"),
    "stock fp32": partial(Stock, dtype="float32"),
    "stock bf16, padded to 20 s": partial(_StockPadded, dtype="bfloat16"),
    "ONNX Runtime fp32": partial(OnnxRuntime, precision="fp32"),
    "ONNX Runtime int8": partial(OnnxRuntime, precision="int8"),
    "OpenVINO fp32": partial(OpenVino, precision="fp32"),
    "OpenVINO bf16": partial(OpenVino, precision="bf16"),
    "OpenVINO int8": partial(OpenVino, precision="int8"),
}
RUNTIMES = {
    "ONNX Runtime fp32": ("onnx", "onnxruntime"),
    "ONNX Runtime int8": ("onnx", "onnxruntime"),
    "OpenVINO fp32": ("onnx", "openvino"),
    "OpenVINO bf16": ("onnx", "openvino"),
    "OpenVINO int8": ("onnx", "openvino", "nncf"),
    "onnx-asr fp32": ("onnx", "onnxruntime", "onnx_asr"),
    "onnx-asr int8": ("onnx", "onnxruntime", "onnx_asr"),
    "faster-whisper int8, sequential": ("faster_whisper", "ctranslate2"),
    "faster-whisper int8, batched": ("faster_whisper", "ctranslate2"),
}


def why_absent(name: str, device: str) -> str | None:
    if (name in RUNTIMES or "int8" in name) and device != "cpu":
        return "it is measured on a CPU only"
    if name in RUNTIMES and not all(map(find_spec, RUNTIMES[name])):
        return "it is not installed; the extra [benchmark] has it"
    if name == "optimum_gaudi int8" and largest_pair() is None:
        return "this build of torch has no exact int8 product for this processor"
    return None
