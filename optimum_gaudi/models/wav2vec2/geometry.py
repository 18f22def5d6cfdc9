"""From audio samples to frames."""

import math
from typing import Any

from torch import Tensor

from ...ops.lengths import conv_output_lengths, full_lengths, mask_to_lengths, receptive_field
from ..frontend import Frontend


class WaveformFrontend(Frontend):
    @property
    def samples_per_frame(self) -> int:
        return math.prod([*self.config.conv_stride, *self._adapter_strides()])

    def frames(self, positions: Tensor) -> Tensor:
        strides = self._adapter_strides()
        return conv_output_lengths(encoder_lengths(self.config, positions), [1] * len(strides), strides)

    def _adapter_strides(self) -> list[int]:
        config = self.config
        return [config.adapter_stride] * config.num_adapter_layers if getattr(config, "add_adapter", False) else []


def min_samples(config: Any) -> int:
    """The samples that make one frame."""
    return receptive_field(config.conv_kernel, config.conv_stride)


def sample_lengths(config: Any, input_values: Tensor, attention_mask: Tensor | None) -> Tensor | None:
    """Real samples per row `[B]`, or None when every frame of the batch is real."""
    if input_values.ndim != 2:
        raise ValueError(f"input_values must be [batch, samples], but its shape is {tuple(input_values.shape)}.")
    if attention_mask is not None:
        if attention_mask.shape != input_values.shape:
            raise ValueError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, but input_values "
                f"{tuple(input_values.shape)}. Pass one mask value per audio sample."
            )
        return mask_to_lengths(attention_mask)
    rows, samples = input_values.shape
    if samples < min_samples(config):
        return full_lengths(rows, samples, input_values.device)
    return None


def encoder_lengths(config: Any, samples: Tensor) -> Tensor:
    """Frames per row that the feature encoder makes from `samples`."""
    return conv_output_lengths(samples, config.conv_kernel, config.conv_stride)
