"""Gaudi's autocast, which lowers far more than the CPU's or CUDA's does."""

import os
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_LOWER = """addmm addbmm baddbmm bmm mm mv dot matmul linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d
conv_transpose3d dropout feature_dropout leaky_relu scaled_dot_product_attention mul mean softmax log_softmax
layer_norm group_norm instance_norm batch_norm"""
_FP32 = """div true_divide exp log log1p pow rsqrt reciprocal logsumexp topk embedding cosine_similarity
cross_entropy_loss nll_loss mse_loss kl_div"""
_WIDEST = {"add", "sub", "cat", "stack", "addcmul"}
_FIRST_ARGUMENT_ONLY = {"layer_norm", "group_norm", "instance_norm", "batch_norm"}

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_libraries = []


def install():
    everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    lower = _op_list("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", _LOWER)
    fp32 = _op_list("PT_HPU_AUTOCAST_FP32_OPS_LIST", _FP32)
    for name in lower | fp32 | _WIDEST:
        policy = "lower" if name in lower else "fp32" if name in fp32 else "widest"
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
            full_name = f"{name}.{schema.overload_name}".rstrip(".")
            if not schema.is_mutable and torch._C._dispatch_has_kernel(f"aten::{full_name}"):
                op = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
                library.impl(full_name, partial(_cast_and_run, op, name, policy), "AutocastPrivateUse1")
    _libraries.extend([everything, library])


def _op_list(variable, built_in):
    if variable in os.environ:
        try:
            return set(Path(os.environ[variable]).read_text().split())
        except OSError:
            warnings.warn(f"Cannot read {variable}; using the built-in list", stacklevel=1)
    return set(built_in.split())


def _is_eligible(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu and value.dtype in (torch.float32, torch.bfloat16)


def _cast_and_run(op, name, policy, *args, **kwargs):
    wide = policy == "widest" and any(_is_eligible(v) and v.dtype == torch.float32 for v in tree_leaves(args))
    dtype = torch.float32 if policy == "fp32" or wide else torch.get_autocast_dtype("hpu")

    def cast(tree):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype) if _is_eligible(tensor) else tensor, tree)

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        if policy == "lower" and name in _FIRST_ARGUMENT_ONLY:
            return op(cast(args[0]), *args[1:], **kwargs)
        return op(*cast(args), **cast(kwargs))
