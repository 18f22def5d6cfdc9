"""SpecAugment's masks, as a config describes them."""

from typing import Any

from torch import Tensor

from ..ops.lengths import full_lengths
from ..ops.spans import sample_span_mask


def sample_mask(config: Any, axis: str, like: Tensor, size: int, lengths: Tensor | None, fit_each_row: bool) -> Tensor:
    """Boolean `[len(like), size]` along the `axis` "time" or "feature", inside any `lengths`."""
    lengths = full_lengths(len(like), size, like.device) if lengths is None else lengths
    probability, span = getattr(config, f"mask_{axis}_prob"), getattr(config, f"mask_{axis}_length")
    least = getattr(config, f"mask_{axis}_min_masks", 0)  # WavLM's config lacks that of features.
    return sample_span_mask(lengths, size, probability, span, least, fit_each_row=fit_each_row)
