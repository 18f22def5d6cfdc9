"""Log-mel features of one fixed window."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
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
        hop, values = self.extractor.hop_length, torch.stack([self._log_mel(row) for row in rows])
        mask = np.arange(0, self.window, hop) < np.array([len(row) for row in rows])[:, None]
        return {self.input_name: values, "attention_mask": torch.from_numpy(mask)}

    @torch.autocast("cpu", enabled=False)
    def _log_mel(self, waveform: NDArray[Any]) -> Tensor:
        """The extractor's values. Frames that see only the window's padding are not computed: they have the floor."""
        extractor, hop = self.extractor, self.extractor.hop_length
        dither = getattr(extractor, "dither", 0.0)
        audio = np.zeros(self.window if dither else min(len(waveform) + extractor.n_fft + hop, self.window), np.float32)
        audio[: len(waveform)] = waveform
        signal = torch.from_numpy(audio) + dither * torch.randn(len(audio)) if dither else torch.from_numpy(audio)
        spectra = torch.stft(signal, extractor.n_fft, hop, window=self._taper, return_complex=True).T[:-1]
        powers = torch.view_as_real(spectra).square_().flatten(1)
        logs = (self._filters @ powers.T).clamp_(min=1e-10).log10_()
        floor = max(float(logs.max()) - 8, -10)
        return F.pad(logs.clamp_(min=floor), (0, self.window // hop - logs.shape[1]), value=floor).add_(4).div_(4)

    @cached_property
    def _taper(self) -> Tensor:
        return torch.hann_window(self.extractor.n_fft, dtype=torch.float32, device="cpu")

    @cached_property
    def _filters(self) -> Tensor:
        """Each column twice, so that the product also adds the squares of the real and the imaginary part."""
        return torch.from_numpy(self.extractor.mel_filters.T.astype(np.float32).repeat(2, 1))
