"""ONNX Runtime and OpenVINO, on one export of the stock model, and each in int8."""

import multiprocessing
import os
import re
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ClassVar

import torch
from transformers import AutoModelForCTC

from ...backends import select_backend
from ...data.audio.waveforms import load
from ...data.text.scoring import error_rates
from .peer import Peer
from .workload import RATE, Workload, describe_streams, evenly_spaced

_WER_MARGIN = 0.015
_CALIBRATION_CLIPS = 8
# Parts that may stay in floating point, with the pattern of their nodes' names.
_PARTS = {"3 convolutions": r"conv_layers\.[0-2]/", "the convolutions": "/conv/", "output_dense": "/output_dense/"}
_PARTS["the last feed-forward layers"] = "/linear2/"


def onnx_file(workload: Workload) -> Path:
    return workload.scratch / "model.onnx"


def export_onnx(workload: Workload) -> None:
    model = AutoModelForCTC.from_pretrained(workload.options.model)
    names = {"input_names": ["input_values"], "output_names": ["logits"], "opset_version": 17}
    axes = {"input_values": {1: "samples"}, "logits": {1: "frames"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.zeros(1, RATE),), onnx_file(workload), dynamic_axes=axes, dynamo=False, **names)  # type: ignore[arg-type]


class Runtime(Peer):
    suffix: ClassVar[str]
    int8_exceptions: ClassVar[Sequence[Sequence[str]]]
    """The `_PARTS` that each setting leaves out, from the fastest setting on."""

    def __init__(self, workload: Workload, precision: str, file: Path | None = None) -> None:
        super().__init__(workload)
        self._remark = self._floats = ""
        if precision == "int8" and file is None:
            # In a process of its own, as quantising takes memory that running does not.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                file, self._remark = pool.submit(_fastest_int8, type(self), workload).result()
        self._reopen = partial(self._open, file or onnx_file(workload), precision)
        self.streams = torch.get_num_threads()
        self._reopen()

    def warm_up(self) -> str:
        """Tries a clip on each core, and one clip on all."""
        seconds = {self.streams: self.second_pass()}
        if self.streams > 1:
            self.streams = 1
            self._reopen()
            seconds[1] = self.second_pass()
        if (best := min(seconds, key=seconds.__getitem__)) != self.streams:
            self.streams = best
            self._reopen()
            self.run()
        return "; ".join(filter(None, [describe_streams(best), self._remark, self._floats]))

    def _open(self, file: Path, precision: str) -> None:
        raise NotImplementedError

    def quantize(self, workload: Workload, exceptions: list[str], file: Path) -> None:
        raise NotImplementedError


def _fastest_int8(kind: type[Runtime], workload: Workload) -> tuple[Path, str]:
    """The first setting that keeps the WER of fp32."""
    test = replace(workload, clips=workload.test_clips)

    def wer(runtime: Runtime) -> float:
        return error_rates([clip.text or "" for clip in test.clips], runtime.run())["wer"]

    limit, tried = wer(plain := kind(test, "fp32")) + _WER_MARGIN, list[str]()
    for number, parts in enumerate(kind.int8_exceptions):
        file = workload.scratch / f"{kind.__name__}{number}{kind.suffix}"
        with redirect_stdout(sys.stderr):
            plain.quantize(workload, [_PARTS[part] for part in parts], file)
        setting = f"all but {' and '.join(parts)}" if parts else "every layer"
        if (found := wer(kind(test, "int8", file))) <= limit:
            return file, f"{setting}, after WERs of {', '.join(tried)}" if tried else setting
        tried.append(f"{found:.1%}")
    raise ArithmeticError(f"no setting kept its WER within {100 * _WER_MARGIN} points of fp32: {', '.join(tried)}")


def session_options(streams: int) -> Any:
    """ONNX Runtime's, for one of so many clips at once."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads() // streams
    return options


def quantize_dynamically(source: Path, operators: list[str], exceptions: list[str], file: Path) -> None:
    nodes = import_module("onnx").load(source, load_external_data=False).graph.node
    names = [node.name for node in nodes if any(re.search(each, node.name) for each in exceptions)]
    options = {"per_channel": True, "reduce_range": not torch.cpu._is_vnni_supported(), "nodes_to_exclude": names}
    import_module("onnxruntime.quantization").quantize_dynamic(source, file, operators, **options)


class OnnxRuntime(Runtime):
    """Its dynamic quantisation, of the matmuls alone: its integer convolutions are slower than those in fp32."""

    suffix, int8_exceptions = ".onnx", ((), ("output_dense",))

    def _open(self, file: Path, precision: str) -> None:
        options, runtime = session_options(self.streams), import_module("onnxruntime")
        self._session: Any = None  # The earlier one's memory goes first.
        self._session = runtime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])

    def quantize(self, workload: Workload, exceptions: list[str], file: Path) -> None:
        quantize_dynamically(onnx_file(workload), ["MatMul"], exceptions, file)

    def _predict(self, inputs: dict[str, Any]) -> Any:
        return self._session.run(None, {"input_values": inputs["input_values"]})[0].argmax(-1)


class OpenVino(Runtime):
    """In int8, NNCF's calibrated quantisation for transformers, and the rest in bf16 if that is native."""

    suffix = ".xml"
    int8_exceptions = (
        (),
        ("3 convolutions",),
        ("output_dense",),
        ("3 convolutions", "output_dense"),
        ("the convolutions", "output_dense"),
    )

    def _open(self, file: Path, precision: str) -> None:
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Or the import reports home.
        is_wide = precision == "fp32" or (precision == "int8" and not select_backend("cpu").has_native_bf16())
        options = {"INFERENCE_PRECISION_HINT": "f32" if is_wide else "bf16", "NUM_STREAMS": str(self.streams)}
        options |= {"PERFORMANCE_HINT": "THROUGHPUT" if self.streams > 1 else "LATENCY"}
        options |= {"INFERENCE_NUM_THREADS": str(torch.get_num_threads()), "ENABLE_HYPER_THREADING": "YES"}
        self._requests = SimpleQueue[Any]()
        model = import_module("openvino").Core().compile_model(str(file), "CPU", options | {"ENABLE_CPU_PINNING": "NO"})
        for _ in range(self.streams):
            self._requests.put(model.create_infer_request())
        self._floats = f"floats in {model.get_property('INFERENCE_PRECISION_HINT').get_type_name()}"

    def quantize(self, workload: Workload, exceptions: list[str], file: Path) -> None:
        os.environ["NNCF_CI"] = "1"  # No telemetry.
        nncf, openvino = import_module("nncf"), import_module("openvino")
        model, extract = openvino.Core().read_model(str(onnx_file(workload))), self._processor.feature_extractor
        clips = evenly_spaced(workload.clips, _CALIBRATION_CLIPS)
        data = [extract(load(clip, RATE), sampling_rate=RATE, return_tensors="np")["input_values"] for clip in clips]
        scope = nncf.IgnoredScope(patterns=[f".*{each}.*" for each in exceptions], validate=False)
        options = {"model_type": nncf.ModelType.TRANSFORMER, "ignored_scope": scope, "subset_size": len(data)}
        openvino.save_model(nncf.quantize(model, nncf.Dataset(data), **options), file, compress_to_fp16=False)

    def _predict(self, inputs: dict[str, Any]) -> Any:
        (request := self._requests.get()).start_async(inputs["input_values"])
        request.wait()
        ids = request.get_output_tensor().data.argmax(-1)
        self._requests.put(request)
        return ids
