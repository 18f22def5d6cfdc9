"""Which operators and dtypes the card has kernels for, and which make the host wait."""

import os

import torch

from .card import DocumentedError, card
from .settings import GENERATION, is_lazy

_FLOATS = {torch.float32, torch.bfloat16, torch.float16}
_NO_KERNEL = {"cummax", "_cummax_helper", "im2col", "_fused_adamw", "_fused_adam"}
# Of the first argument, in the oldest documented bridge.
_DTYPES = {
    "topk": _FLOATS | {torch.int16},
    "sort": _FLOATS | {torch.int16},
    "scatter_add": _FLOATS,
    "scatter_reduce": _FLOATS,
    "max_pool2d_with_indices": _FLOATS,
    "native_group_norm": {torch.float32, torch.bfloat16},
}
# Listed only by later bridges, or by none, though such code is known to run.
_UNLISTED = {("mul", torch.bool), ("random", torch.int64), ("gather", torch.int64), ("glu", torch.bfloat16)}
_UNLISTED |= {(comparison, torch.bool) for comparison in ("eq", "ne", "lt", "le", "gt", "ge")}
_READS_ON_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
_INDEXING = {"index", "index_put", "_index_put_impl"}


def holds_int64_in_32_bits():
    default = "0" if is_lazy() or GENERATION == "GAUDI" else "1"
    return os.environ.get("PT_ENABLE_INT64_SUPPORT", default) in ("0", "false")


def check(name, args, kwargs, tensors):
    """Apply the card's rules to one call of the operator `name`."""
    on_card = [tensor for tensor in tensors if not tensor.is_cpu]
    if name not in _INDEXING and any(tensor.is_cpu and tensor.ndim > 0 for tensor in tensors):
        raise DocumentedError(f"{name}: expected all tensors to be on the same device, but found hpu:0 and cpu")
    if "fp8" in name and len(on_card) < len(tensors):
        raise DocumentedError(f"{name}: a scale is a tensor on the card, or a float")
    if name == "copy" and len({tensor.dtype for tensor in tensors}) > 1 and _has_fp8(tensors):
        card.unverified("no source says what a plain cast to or from FP8 does on the card")
    if not _has_kernel(name, args, kwargs, {tensor.dtype for tensor in on_card}):
        _fall_back(name)
    if any(tensor.dtype == torch.float64 for tensor in on_card):
        card.unverified("float64 is silently held as fp32")
    if on_card and (name, on_card[0].dtype) in _UNLISTED:
        card.unverified(f"{name} on {on_card[0].dtype} is in no operator table of the oldest bridge")

    if name in _READS_ON_HOST:
        card.host_read(name)
    elif name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1]):
        if name == "index":
            card.host_read("indexing with a mask")
        else:
            card.events["mask_write"] += 1
    elif name == "_ctc_loss":
        card.frozen_if_capturing("F.ctc_loss, whose lengths are Python lists,")


def _has_fp8(tensors):
    return any(tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) for tensor in tensors)


def _has_kernel(name, args, kwargs, dtypes):
    if name in _NO_KERNEL or any(dtype.is_complex for dtype in dtypes):
        return False
    if GENERATION == "GAUDI" and torch.float16 in dtypes:
        return False
    if name == "sort" and kwargs.get("stable"):
        dim = kwargs.get("dim", -1) % args[0].ndim
        if dim == 0 or args[0].shape[dim] > 37:
            return False
    if "batch_norm" in name and "backward" not in name:  # The weight, the bias and the running statistics.
        return all(each.dtype == torch.float32 for each in args[1:5] if isinstance(each, torch.Tensor))
    if name == "where" and args[0].dtype != torch.bool:
        return False
    return name not in _DTYPES or args[0].dtype in _DTYPES[name]


def _fall_back(name):
    allowed = os.environ.get("PT_HPU_PLACE_ON_CPU", "")
    if card.tape is not None:
        raise DocumentedError(f"{name}: cpu fallback is not supported during hpu graph capturing")
    if allowed and name not in allowed.split(","):
        raise DocumentedError(f"{name} has no HPU kernel, and PT_HPU_PLACE_ON_CPU forbids the fallback")
    card.fallbacks[name] += 1
    card.launch()
