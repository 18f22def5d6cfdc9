"""Log-mel features of one fixed window."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...ops.banded import Banded
from ..frontend import Frontend

_FILTER_GROUPS = 5


class MelWindowFrontend(Frontend):
    input_name = "input_features"
    processor_name = "WhisperProcessor"
    has_fixed_window = True

    def features(self, waveform: NDArray[Any]) -> NDArray[Any]:
        return waveform  # The window's padding is part of Whisper's input, so the features follow it.

    def collate(self, rows: Sequence[NDArray[Any]], samples: int) -> dict[str, Tensor]:
        """`[B, bins, frames]`, computed on the host: the card has no complex numbers."""
        hop = self.extractor.hop_length
        values = torch.empty(
            len(rows), self.extractor.feature_size, self.window // hop, dtype=torch.float32, device="cpu"
        )
        for row, own in zip(rows, values, strict=True):
            self._log_mel(row, own)
        mask = np.arange(0, self.window, hop) < np.array([len(row) for row in rows])[:, None]
        return {self.input_name: values, "attention_mask": torch.from_numpy(mask)}

    @torch.autocast("cpu", enabled=False)
    def _log_mel(self, waveform: NDArray[Any], out: Tensor) -> None:
        """The extractor's values. Frames that see only the window's padding are not computed: they have the floor."""
        extractor, hop = self.extractor, self.extractor.hop_length
        dither = getattr(extractor, "dither", 0.0)
        audio = np.zeros(self.window if dither else min(len(waveform) + extractor.n_fft + hop, self.window), np.float32)
        audio[: len(waveform)] = waveform
        signal = torch.from_numpy(audio) + dither * torch.randn(len(audio)) if dither else torch.from_numpy(audio)
        spectra = torch.stft(signal, extractor.n_fft, hop, window=self._taper, return_complex=True).T[:-1]
        powers = torch.view_as_real(spectra).square_().flatten(1)
        logs = self._filters.times(powers).clamp_(min=1e-10).log10_()
        floor = max(float(logs.max()) - 8, -10)
        out[:, : len(logs)] = logs.clamp_(min=floor).add_(4).mul_(0.25).T
        out[:, len(logs) :] = (floor + 4) / 4

    @cached_property
    def _taper(self) -> Tensor:
        return torch.hann_window(self.extractor.n_fft, dtype=torch.float32, device="cpu")

    @cached_property
    def _filters(self) -> Banded:
        """Each row twice, so that the product also adds the squares of the real and the imaginary part."""
        return Banded(torch.from_numpy(self.extractor.mel_filters.astype(np.float32).repeat(2, 0)), _FILTER_GROUPS)
