"""Log-mel features of one fixed window."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..frontend import Frontend


class MelWindowFrontend(Frontend):
    input_name = "input_features"
    processor_name = "WhisperProcessor"
    has_fixed_window = True

    def features(self, waveform: NDArray[Any]) -> NDArray[Any]:
        return waveform  # The window's padding is part of Whisper's input, so the features follow it.

    def collate(self, rows: Sequence[NDArray[Any]], samples: int) -> dict[str, Tensor]:
        """`[B, bins, frames]`, computed on the host: the card has no complex numbers."""
        padded, mask = super().collate(rows, self.window).values()
        features = self.extractor(list(padded.numpy()), sampling_rate=self.sampling_rate, return_attention_mask=False)
        frames = mask[:, :: self.extractor.hop_length].contiguous()
        return {self.input_name: torch.from_numpy(np.stack(features["input_features"])), "attention_mask": frames}
