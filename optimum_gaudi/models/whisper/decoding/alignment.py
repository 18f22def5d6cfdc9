"""Where in its window each token is said, as the alignment heads have it."""

from typing import Any

import torch
from torch import Tensor

from .rules import NEVER

_MEDIAN_FRAMES = 7


def alignment_heads(model: Any) -> tuple[tuple[int, int], ...]:
    """Layer and head. None where the list is missing, or is that of a larger model which this one was cut from."""
    heads = tuple((layer, head) for layer, head in getattr(model.generation_config, "alignment_heads", None) or ())
    layers, width = model.config.decoder_layers, model.config.decoder_attention_heads
    return heads if all(0 <= layer < layers and 0 <= head < width for layer, head in heads) else ()


def affinity(scores: Tensor, is_token: Tensor, is_frame: Tensor) -> Tensor:
    """`[tokens, frames]` from the heads' `scores`: how much more a token attends to a frame than the others do."""
    weights, real = torch.where(is_frame, scores, NEVER).softmax(-1), is_token.float()[:, None]
    centred = weights - (weights * real).sum(1, keepdim=True) / real.sum()
    variance = (centred * centred * real).sum(1, keepdim=True) / real.sum()
    return _running_median(centred * variance.clamp(min=1e-30).rsqrt()).mean(0)


def _running_median(values: Tensor) -> Tensor:
    """Along the last axis, by passes that each carry the largest to the end."""
    half, frames = _MEDIAN_FRAMES // 2, values.shape[-1]
    padded = torch.cat([values[..., :1]] * half + [values] + [values[..., -1:]] * half, -1)
    rest = [padded[..., shift : shift + frames] for shift in range(_MEDIAN_FRAMES)]
    for _ in range(half + 1):
        largest = rest.pop()
        for index, other in enumerate(rest):
            rest[index], largest = torch.minimum(largest, other), torch.maximum(largest, other)
    return largest
