"""Silero's voice detector, run on the host from its published weights."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from ..errors import UsageError

RATE, STEP, CONTEXT = 16_000, 512, 64
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}

State = tuple[Tensor, Tensor]


class Silero:
    """Only the LSTM has state, so all else takes every step at once."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights
        self._recurrent = [weights[f"lstm_cell.{kind}_{of}"] for kind in ("weight", "bias") for of in ("ih", "hh")]

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def __call__(self, steps: Tensor, state: State | None) -> tuple[Tensor, State]:
        """The probability of speech in each of `steps` `[N, CONTEXT + STEP]`, and the state after the last."""
        weights = self._weights
        frames = F.pad(steps, (0, CONTEXT), "reflect").unfold(1, 256, 128).contiguous()
        hidden = torch.hypot(*F.linear(frames, weights["stft_conv.weight"][:, 0]).mT.chunk(2, dim=1))
        for name, stride in _STRIDES.items():
            hidden = F.conv1d(hidden, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, 1).relu()
        before = state or (steps.new_zeros(1, 1, 128), steps.new_zeros(1, 1, 128))
        hidden, output, cell = torch.lstm(hidden.mT, before, self._recurrent, True, 1, 0.0, False, False, False)
        logits = F.linear(hidden.relu(), weights["final_conv.weight"][..., 0], weights["final_conv.bias"])
        return logits.sigmoid().flatten(), (output, cell)


@cache
def silero() -> Silero:
    """The package is only located: importing it would set torch's threads to 1."""
    spec = find_spec("silero_vad")
    path = Path(spec.origin).with_name("data") / "silero_vad_16k.safetensors" if spec and spec.origin else None
    if path is None or not path.is_file():
        raise UsageError("Voice detection needs Silero's weights. Install silero-vad>=6.3, or add --no_vad.")
    return Silero(load_file(path))
