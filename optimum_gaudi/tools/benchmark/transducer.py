"""The contenders with a transducer. All decode greedily."""

import json
import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...checkpoints import Checkpoint
from ...data.audio.waveforms import load
from ...models.conformer.block import Pointwise
from .runtimes import Runtime, onnx_file, quantize_dynamically, session_options
from .transcription import OURS, Stock
from .workload import RATE, Contender, Workload

_FILES = ("encoder-model.onnx", "decoder_joint-model.onnx")


def _stock_model(name: str) -> Any:
    return Checkpoint(name).port().tasks["transducer"].from_pretrained(name)


class _Stock(Stock):
    load_model = staticmethod(_stock_model)

    def _transcribe(self, members: list[int]) -> list[str]:
        inputs = self._processor([load(self._clips[index], RATE) for index in members], sampling_rate=RATE)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It warns of the length that it has chosen itself.
            written = self._model.generate(**inputs.to(self._model.device, self._model.dtype)).sequences
        return self._processor.batch_decode(written, skip_special_tokens=True, group_tokens=False)


class _OnnxAsr(Runtime):
    """On an export of the stock model. In int8, ONNX Runtime's dynamic quantisation of its matmuls and its LSTM."""

    suffix, int8_exceptions = "", ((), ("the last feed-forward layers",))

    def _open(self, file: Path, precision: str) -> None:
        options = session_options(self.streams)
        self._model: Any = None  # The earlier one's memory goes first.
        kind = json.loads((file / "config.json").read_text())["model_type"]
        load_model = import_module("onnx_asr").load_model
        self._model = load_model(kind, file, sess_options=options, providers=["CPUExecutionProvider"])

    def quantize(self, workload: Workload, exceptions: list[str], file: Path) -> None:
        file.mkdir()
        for name in ("config.json", "vocab.txt"):
            (file / name).write_bytes((onnx_file(workload) / name).read_bytes())
        for name in _FILES:
            quantize_dynamically(onnx_file(workload) / name, ["MatMul", "LSTM"], exceptions, file / name)

    def _transcribe(self, members: list[int]) -> list[str]:
        return self._model.recognize([load(self._clips[index], RATE) for index in members])


class _Encoder(nn.Module):
    """With the inputs and outputs that onnx-asr expects. It gets one clip at a time, so it is spared the masks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        frames = self.model.get_audio_features(features[:, :, : length[0]].transpose(1, 2)).pooler_output
        return frames.transpose(1, 2), (length - 1) // self.model.config.encoder_config.subsampling_factor + 1


class _Step(_Encoder):
    def forward(self, frame: Tensor, token: Tensor, length: Tensor, *state: Tensor) -> Any:  # type: ignore[override]
        decoder = self.model.decoder
        output, after = decoder.lstm(decoder.embedding(token), state)
        return self.model.joint(decoder.decoder_projector(output), frame.transpose(1, 2)), length + 0, *after


def export_for_onnx_asr(workload: Workload) -> None:
    """In a process of its own, as it takes twice the model's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_export, workload.options.model, onnx_file(workload)).result()


def _export(name: str, folder: Path) -> None:
    model, tokenizer = _stock_model(name), transformers.AutoTokenizer.from_pretrained(name)
    config, bins = model.config, model.config.encoder_config.num_mel_bins
    for module in model.modules():  # As matmuls these are quantised too, which makes the peer faster.
        if type(module) is nn.Conv1d and module.kernel_size == (1,):
            module.__class__ = Pointwise
    folder.mkdir()
    export: Any = partial(torch.onnx.export, opset_version=17, dynamo=False)
    state, one = torch.zeros(config.num_decoder_layers, 1, config.decoder_hidden_size), torch.ones(1, dtype=torch.int32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        export(
            _Encoder(model).eval(),
            (torch.zeros(1, bins, 101), torch.tensor([100])),
            str(folder / _FILES[0]),
            input_names=["audio_signal", "length"],
            output_names=["outputs", "encoded_lengths"],
            dynamic_axes={"audio_signal": {2: "positions"}, "outputs": {2: "frames"}},
        )
        export(
            _Step(model).eval(),
            (state[0, :, :, None], one[None], one, state, state.clone()),
            str(folder / _FILES[1]),
            input_names=["encoder_outputs", "targets", "target_length", "input_states_1", "input_states_2"],
            output_names=["outputs", "prednet_lengths", "output_states_1", "output_states_2"],
        )
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    tokens[config.blank_token_id] = "<blk>"
    (folder / "vocab.txt").write_text("".join(f"{token} {id}\n" for id, token in enumerate(tokens)), encoding="utf-8")
    kind = "nemo-conformer-tdt" if getattr(config, "durations", ()) else "nemo-conformer-rnnt"
    settings = {"features_size": bins, "subsampling_factor": config.encoder_config.subsampling_factor}
    (folder / "config.json").write_text(json.dumps({"model_type": kind} | settings))


CONTENDERS: dict[str, Callable[[Workload], Contender]] = OURS | {
    "stock bf16": partial(_Stock, dtype="bfloat16"),
    "stock fp32": partial(_Stock, dtype="float32"),
    "onnx-asr fp32": partial(_OnnxAsr, precision="fp32"),
    "onnx-asr int8": partial(_OnnxAsr, precision="int8"),
}
