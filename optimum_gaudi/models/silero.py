"""Silero's voice detector, run on the host from its published weights."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from ..errors import UsageError
from ..ops.banded import Banded

RATE, STEP, CONTEXT = 16_000, 512, 64
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}
_FRAMES, _STEPS_IN_THE_CACHE = 4, 256

State = tuple[Tensor, Tensor]


class Silero:
    """Only the LSTM has state, so all else takes every step at once.

    A step has four frames. Over so few, a convolution is quickest as one matrix, and the spectrum as an FFT.
    """

    @torch.autocast("cpu", enabled=False)
    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._taper, self._layers = weights["stft_conv.weight"][0, 0], list[tuple[Tensor, Banded]]()
        frames = _FRAMES
        for name, stride in _STRIDES.items():
            weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
            units = torch.eye(frames * weight.shape[1], dtype=weight.dtype, device="cpu").unflatten(1, (frames, -1)).mT
            responses = F.conv1d(units, weight, None, stride, 1).mT
            frames = responses.shape[1]
            self._layers.append((bias.repeat(frames), Banded(responses.flatten(1), frames)))
        self._recurrent = [weights[f"lstm_cell.{kind}_{of}"] for kind in ("weight", "bias") for of in ("ih", "hh")]
        self._final = weights["final_conv.weight"][..., 0], weights["final_conv.bias"]

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def __call__(self, steps: Tensor, state: State | None) -> tuple[Tensor, State]:
        """The probability of speech in each of `steps` `[N, CONTEXT + STEP]`, and the state after the last."""
        hidden = torch.cat([self._encoded(some) for some in steps.split(_STEPS_IN_THE_CACHE)])[:, None]
        before = state or (steps.new_zeros(1, 1, 128), steps.new_zeros(1, 1, 128))
        hidden, output, cell = torch.lstm(hidden, before, self._recurrent, True, 1, 0.0, False, False, False)
        return F.linear(hidden.relu(), *self._final).sigmoid().flatten(), (output, cell)

    def _encoded(self, steps: Tensor) -> Tensor:
        frames = torch.cat([steps, steps[:, -CONTEXT - 1 : -1].flip(1)], 1).unfold(1, 256, 128)
        hidden = torch.from_numpy(np.abs(torch.fft.rfft(frames * self._taper).numpy())).flatten(1)
        for bias, matrix in self._layers:
            hidden = matrix.times(hidden).add_(bias).relu_()
        return hidden


@cache
def silero() -> Silero:
    """The package is only located: importing it would set torch's threads to 1."""
    spec = find_spec("silero_vad")
    path = Path(spec.origin).with_name("data") / "silero_vad_16k.safetensors" if spec and spec.origin else None
    if path is None or not path.is_file():
        raise UsageError("Voice detection needs Silero's weights. Install silero-vad>=6.3, or add --no_vad.")
    return Silero(load_file(path))
