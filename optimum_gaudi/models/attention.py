"""The attention implementation "gaudi_fused_sdpa", and the choice of an implementation."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..backends import KernelOptions, backend_of, card_is_present
from ..backends.kernels import AttentionKernel
from ..backends.options import environment_switch
from ..compat import attention_of
from ..errors import UsageError
from .port import FUSED_SDPA, Ported


class MultiHead(Ported):
    heavy_layers: tuple[tuple[str, str | None], ...] = (
        ("q_proj", None),
        ("k_proj", None),
        ("v_proj", None),
        ("out_proj", None),
    )
    attention_kernel: AttentionKernel | None = None
    """What preparing for inference has put in the place of the configured attention."""

    def dropout_rate(self) -> float:
        return self.dropout

    def _split_heads(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)


def own_names(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Of layers, with wav2vec2's for the attention's projections translated to those of `model`."""
    own = next((each for each in model.modules() if isinstance(each, MultiHead)), MultiHead).heavy_layers
    renamed = {usual: name for (usual, _), (name, _) in zip(MultiHead.heavy_layers, own, strict=False)}
    return [renamed.get(name, name) for name in names]


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, with_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """`[B, H, T, D]` to `[B, T, H * D]`, as the config of `module` says. Causality is a matter for `mask`.

    Fused kernels keep no weights, so `with_weights` takes the explicit form whatever is configured.
    """
    if module.attention_kernel is not None and not with_weights:
        return module.attention_kernel(query, key, value, mask, scale).transpose(1, 2).flatten(2), None
    implementation = "eager" if with_weights else attention_of(module.config)
    dropout = module.dropout_rate() if module.training else 0.0
    if implementation == "eager":
        scores = query @ key.transpose(2, 3) * scale
        if mask is not None:
            scores = scores + mask if mask.is_floating_point() else additive_mask(mask, scores)
        weights = F.dropout(scores.softmax(-1), dropout).to(value.dtype)
        return (weights @ value).transpose(1, 2).flatten(2), weights if with_weights else None
    # Not through the registry: optimum-habana may hold the same name there.
    is_best = implementation == "sdpa" and not backend_of(query).kernels.has_fused_attention
    kernel = fused_sdpa_forward if is_best or implementation == FUSED_SDPA else ALL_ATTENTION_FUNCTIONS[implementation]
    if mask is not None and mask.is_floating_point():
        mask = mask.to(query.dtype)
    return kernel(module, query, key, value, mask, dropout=dropout, scaling=scale, is_causal=False)[0].flatten(2), None


def additive_mask(attended: Tensor, bias: Tensor) -> Tensor:
    """`bias` where `attended`, and elsewhere the finite value that Gaudi's kernel is tested with."""
    return torch.where(attended, bias, max(-1e9, torch.finfo(bias.dtype).min))


def fused_sdpa_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The device's best attention kernel, in transformers' convention: `[B, H, T, D]` in, `[B, T, H, D]` out."""
    options = module.kernel_options if isinstance(module, Ported) else KernelOptions.from_environment()
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    # A given mask already holds the causal pattern.
    causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    output = backend_of(query).kernels.attention(query, key, value, attention_mask, dropout, scaling, causal, options)
    return output.transpose(1, 2), None


def register_attention() -> None:
    """Make transformers accept the name, unless optimum-habana has: its models keep its function."""
    if FUSED_SDPA not in ALL_ATTENTION_FUNCTIONS:
        AttentionInterface.register(FUSED_SDPA, fused_sdpa_forward)
        AttentionMaskInterface.register(FUSED_SDPA, _mask_for_stock_models)


def _mask_for_stock_models(*args: Any, **kwargs: Any) -> Tensor | None:
    """Without a mask entry transformers passes no mask, which is what optimum-habana's function expects."""
    return sdpa_mask(*args, **kwargs) if ALL_ATTENTION_FUNCTIONS[FUSED_SDPA] is fused_sdpa_forward else None


def default_attention() -> str:
    """The implementation for a model that asked for none: fused beside a card, unless USE_FLASH_ATTENTION is 0."""
    wanted = environment_switch("USE_FLASH_ATTENTION")
    return FUSED_SDPA if (card_is_present() if wanted is None else wanted) else "sdpa"


def check_attention(implementation: str | None) -> None:
    """Refuse the implementations that unpad the batch or need a mask format of their own."""
    if implementation and any(family in implementation for family in ("flash", "flex", "paged")):
        raise UsageError(
            f"attn_implementation={implementation!r} does not run on static shapes. "
            f"Use {FUSED_SDPA!r}, 'sdpa' or 'eager'."
        )
