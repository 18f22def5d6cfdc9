"""Filter banks as a model's input. They are made on the host, of each clip alone."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ...ops.lengths import full_lengths, mask_to_lengths, zero_padding
from ..frontend import Frontend
from ..port import FrameHead


class FilterBankFrontend(Frontend):
    input_name = "input_features"

    @property
    def width(self) -> int:
        """The values of one position."""
        raise NotImplementedError

    def features(self, waveform: NDArray[Any]) -> NDArray[Any]:
        """Without the last position that the extractor adds and masks."""
        if (count := self.positions(len(waveform))) < 2:  # Too few to have a variance.
            return np.zeros((count, self.width), np.float32)
        extracted = self.extractor(waveform, sampling_rate=self.sampling_rate, return_tensors="np")
        return extracted[self.input_name][0, :count]


class FilterBankHead(FrameHead):
    def frame_lengths(self, values: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        lengths = _lengths(values, attention_mask)
        return None if lengths is None else self.frontend.frames(lengths)


def real_part(features: Tensor, mask: Tensor | None, width: int, is_exact: bool) -> tuple[Tensor, Tensor | None]:
    """`features` with at least one position and with zeros for padding, and the real positions per row."""
    if features.shape[2:] != (width,) or (mask is not None and mask.shape != features.shape[:2]):
        shapes = " and ".join(str(tuple(each.shape)) for each in (features, mask) if each is not None)
        raise ValueError(
            f"input_features must be [batch, positions, {width}] and attention_mask [batch, positions], "
            f"but got {shapes}. Make both with the checkpoint's feature extractor."
        )
    lengths = _lengths(features, mask)
    features = features if features.shape[1] else F.pad(features, (0, 0, 0, 1))
    return zero_padding(features, lengths if is_exact else None), lengths


def _lengths(features: Tensor, mask: Tensor | None) -> Tensor | None:
    if features.shape[1] == 0:
        return full_lengths(len(features), 0, features.device)
    return None if mask is None else mask_to_lengths(mask)
