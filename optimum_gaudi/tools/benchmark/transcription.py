"""The contenders in transcription."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCTC, AutoProcessor

from ...data.audio.waveforms import load
from ...inference.transcriber import Transcriber
from .workload import PADDED, PADDED_SECONDS, RATE, Contender, Workload

_STOCK_BATCHES, _STOCK_BATCHES_ON_A_GPU = (1, 8), (8, 32)


class _Ours(Contender):
    def __init__(self, workload: Workload, dtype: str, cuda_graphs: bool = False) -> None:
        options, self._clips = workload.options, workload.clips
        self._engine = Transcriber.from_pretrained(
            options.model, device=options.device, dtype=dtype, cuda_graphs=cuda_graphs
        )._engine

    def run(self) -> list[str]:
        return [getattr(result, "text", "") for result in self._engine.transcribe(self._clips)]


class _Peer(Contender):
    """transformers' processor around some runtime, on clips sorted by length."""

    def __init__(self, workload: Workload) -> None:
        self._clips, self._processor = workload.clips, AutoProcessor.from_pretrained(workload.options.model)
        self.rows, self.padding = 1, dict[str, Any](padding=True)

    def warm_up(self) -> str:
        return super().warm_up() or "one clip at a time"

    def run(self) -> list[str]:
        order, texts = np.argsort([clip.duration for clip in self._clips]), dict[int, str]()
        for first in range(0, len(order), self.rows):
            members = order[first : first + self.rows].tolist()
            audio = [load(self._clips[index], RATE) for index in members]
            inputs = self._processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="np", **self.padding)
            texts.update(zip(members, self._processor.batch_decode(self._predict(dict(inputs))), strict=True))
        return [texts[index] for index in range(len(order))]

    def _predict(self, inputs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Stock(_Peer):
    def __init__(self, workload: Workload, dtype: str) -> None:
        super().__init__(workload)
        options = workload.options
        self._model = AutoModelForCTC.from_pretrained(options.model).to(options.device, getattr(torch, dtype))

    def warm_up(self) -> str:
        seconds, sizes = {}, _STOCK_BATCHES_ON_A_GPU if self._model.device.type == "cuda" else _STOCK_BATCHES
        for self.rows in sizes:
            self.run()
            started = time.perf_counter()
            self.run()
            seconds[self.rows] = time.perf_counter() - started
        self.rows = min(seconds, key=seconds.__getitem__)
        return f"batches of {self.rows}, the faster of {' and '.join(map(str, sizes))}"

    @torch.no_grad()
    def _predict(self, inputs: dict[str, Any]) -> Any:
        tensors = {name: torch.from_numpy(array).to(self._model.device) for name, array in inputs.items()}
        tensors["input_values"] = tensors["input_values"].to(self._model.dtype)
        return self._model(**tensors).logits.argmax(-1).cpu()


class _StockPadded(_Stock):
    def __init__(self, workload: Workload, dtype: str) -> None:
        super().__init__(workload, dtype)
        self.rows, self.padding = workload.options.batch_size, PADDED

    def warm_up(self) -> str:
        self._predict({"input_values": np.zeros((self.rows, PADDED_SECONDS * RATE), np.float32)})
        return f"batches of {self.rows}"


class _OnnxRuntime(_Peer):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        runtime = import_module("onnxruntime")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = runtime.InferenceSession(str(onnx_file(workload)), options, providers=["CPUExecutionProvider"])

    def _predict(self, inputs: dict[str, Any]) -> Any:
        return self._session.run(None, {"input_values": inputs["input_values"]})[0].argmax(-1)


class _OpenVino(_Peer):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Or the import reports home.
        options = {"INFERENCE_PRECISION_HINT": "bf16", "PERFORMANCE_HINT": "LATENCY"}
        options["INFERENCE_NUM_THREADS"] = str(torch.get_num_threads())
        self._model = import_module("openvino").Core().compile_model(str(onnx_file(workload)), "CPU", options)

    def warm_up(self) -> str:
        return f"{super().warm_up()}, in {self._model.get_property('INFERENCE_PRECISION_HINT').get_type_name()}"

    def _predict(self, inputs: dict[str, Any]) -> Any:
        return self._model(inputs["input_values"])[0].argmax(-1)


def onnx_file(workload: Workload) -> Path:
    return workload.scratch / "model.onnx"


def export_onnx(workload: Workload) -> None:
    model = AutoModelForCTC.from_pretrained(workload.options.model)
    names = {"input_names": ["input_values"], "output_names": ["logits"], "opset_version": 17}
    axes = {"input_values": {1: "samples"}, "logits": {1: "frames"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.zeros(1, RATE),), onnx_file(workload), dynamic_axes=axes, dynamo=False, **names)  # type: ignore[arg-type]


CONTENDERS: dict[str, Callable[[Workload], Contender]] = {
    "optimum_gaudi bf16": partial(_Ours, dtype="bfloat16"),
    "optimum_gaudi bf16, CUDA graphs": partial(_Ours, dtype="bfloat16", cuda_graphs=True),
    "optimum_gaudi fp32": partial(_Ours, dtype="float32"),
    "stock bf16": partial(_Stock, dtype="bfloat16"),
    "stock fp32": partial(_Stock, dtype="float32"),
    "stock bf16, padded to 20 s": partial(_StockPadded, dtype="bfloat16"),
    "ONNX Runtime fp32": _OnnxRuntime,
    "OpenVINO bf16": _OpenVino,
}
RUNTIMES = {"ONNX Runtime fp32": "onnxruntime", "OpenVINO bf16": "openvino"}


def why_absent(name: str, device: str) -> str | None:
    if name in RUNTIMES and device != "cpu":
        return "it is measured on a CPU only"
    if name in RUNTIMES and not (find_spec(RUNTIMES[name]) and find_spec("onnx")):
        return "it is not installed; the extra [benchmark] has it"
    return None
