"""SpecAugment."""

from typing import Any

import torch
from torch import Tensor

from ...ops.spans import sample_span_mask


def spec_augment(model: Any, hidden: Tensor, lengths: Tensor | None, time_mask: Tensor | None) -> Tensor:
    """Mask spans of frames and of features in `hidden` `[B, T, C]`, as `model`'s config asks.

    A given `time_mask` `[B, T]` replaces the sampled one and also applies in evaluation.
    """
    config = model.config
    if not getattr(config, "apply_spec_augment", True):
        return hidden
    rows, frames, channels = hidden.shape

    def whole(size: int) -> Tensor:
        return torch.full((rows,), size, dtype=torch.int32, device=hidden.device)

    if time_mask is None and model.training and config.mask_time_prob > 0:
        time_mask = sample_time_mask(model, whole(frames) if lengths is None else lengths, frames)
    if time_mask is not None:
        if not hasattr(model, "masked_spec_embed"):
            raise ValueError("This model was built without a mask embedding. Load it with mask_time_prob > 0.")
        time_mask = torch.as_tensor(time_mask, device=hidden.device).bool()
        hidden = torch.where(time_mask[:, :, None], model.masked_spec_embed.to(hidden.dtype), hidden)

    if model.training and config.mask_feature_prob > 0:
        feature_mask = sample_span_mask(
            whole(channels),
            channels,
            config.mask_feature_prob,
            config.mask_feature_length,
            getattr(config, "mask_feature_min_masks", 0),  # WavLM's config lacks it.
            fit_each_row=True,
        )
        hidden = torch.where(feature_mask[:, None], 0.0, hidden)
    return hidden


def sample_time_mask(model: Any, lengths: Tensor, frames: int) -> Tensor:
    config = model.config
    spans = (config.mask_time_prob, config.mask_time_length, config.mask_time_min_masks)
    return sample_span_mask(lengths, frames, *spans, fit_each_row=model.exact_padding)
