"""The bridge's FP8 operators. They round by a table of E4M3's numbers, and so owe nothing to torch's own cast."""

import torch

from .card import DocumentedError, card
from .settings import GENERATION, is_lazy

E4M3 = torch.float8_e4m3fn
LARGEST = 240 if GENERATION == "GAUDI2" else 448
_ALIGNED = {2.0**exponent for exponent in ((4, 0, -4, -8) if GENERATION == "GAUDI2" else range(-55, 8))}
# In the order of their codes: 3 bits of mantissa, a bias of 7, and subnormals.
_NUMBERS = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
_NUMBERS = torch.tensor([number for number in _NUMBERS if number <= LARGEST])
_MIDPOINTS = (_NUMBERS[1:] + _NUMBERS[:-1]) / 2
_library = torch.library.Library("hpu", "FRAGMENT")


def _operator(schema, fake, compiles_with_floats=True):
    """`SCALE` is a tensor, or in the overload "scalar" a float. One call cannot mix them."""

    def register(kernel):
        def enter(*args, **kwargs):
            if GENERATION == "GAUDI":
                raise DocumentedError("first-generation Gaudi has no FP8")
            card.events[kernel.__name__] += 1
            return kernel(*args, **kwargs)

        for overload, scale in (("", "Tensor?"), (".scalar", "float")):
            name = kernel.__name__ + overload
            _library.define(name + schema.replace("SCALE", scale))
            _library.impl(name, enter, "CPU")
            if compiles_with_floats or not overload:
                torch.library.register_fake(f"hpu::{name}", fake, lib=_library)

    return register


def _require(condition, message):
    if not condition:
        raise DocumentedError(message)


def _narrowed(values):
    """To the nearest number, to the even code at a tie, and saturating."""
    size = values.abs().contiguous()
    below, above = torch.bucketize(size, _MIDPOINTS), torch.bucketize(size, _MIDPOINTS, right=True)
    return (torch.where(below % 2 == 0, below, above) + 128 * values.signbit()).to(torch.uint8).view(E4M3)


def _widened(narrow, scale):
    _require(narrow.dtype == E4M3, "this operand must be in FP8")
    if (narrow.float().abs() > LARGEST).any():
        card.unverified(f"{GENERATION} would read an E4M3 number above {LARGEST} as infinity or NaN")
    return narrow.float() * (1 if scale is None else scale)


def _wide(dtype):
    _require(dtype in (torch.float32, torch.bfloat16), "the wide side of an FP8 operator is fp32 or bf16")
    return dtype


@_operator(
    "(Tensor input, SCALE scale, bool stochastic_rounding=False, bool is_amax=False, ScalarType? dtype=None, "
    "int[]? scale_shape=None) -> (Tensor, Tensor)",
    lambda input, scale, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None: (
        input.new_empty(input.shape, dtype=dtype),
        input.new_empty(() if is_amax else 0, dtype=torch.float32),
    ),
)
def cast_to_fp8_v2(input, scale, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    _require(dtype is not None, "cast_to_fp8_v2 needs a dtype")
    if dtype != E4M3 or stochastic_rounding:
        raise NotImplementedError("the simulated card rounds to the nearest E4M3 only")
    _wide(input.dtype)
    amax = input.abs().max().float() if is_amax else torch.empty(0)
    return _narrowed(input.float() * (1 if scale is None else scale)), amax


@_operator(
    "(Tensor input, SCALE scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
    lambda input, scale, out_dtype, scale_shape=None: input.new_empty(input.shape, dtype=out_dtype),
)
def cast_from_fp8(input, scale, out_dtype, scale_shape=None):
    return _widened(input, scale).to(_wide(out_dtype))


def _product(left, trans_left, right, trans_right):
    return (left.mT if trans_left else left) @ (right.mT if trans_right else right)


@_operator(
    "(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype, SCALE A_scale_inv, "
    "SCALE B_scale_inv, Tensor? bias=None, bool accumulate=False, int[]? B_scale_shape=None) -> Tensor",
    lambda A, trans_A, B, trans_B, D, out_dtype, *_, **__: _product(A.to(out_dtype), trans_A, B.to(out_dtype), trans_B),
)
def fp8_gemm_v2(
    A, trans_A, B, trans_B, D, out_dtype, A_scale_inv, B_scale_inv, bias=None, accumulate=False, B_scale_shape=None
):
    scales = [1 if scale is None else scale for scale in (A_scale_inv, B_scale_inv)]
    if all(isinstance(scale, float) and scale in _ALIGNED for scale in scales):
        _require(is_lazy() or card.runs_compiled, "two aligned float scales are unsupported in plain eager mode")
        card.events["aligned product"] += 1
    _require(accumulate == (D is not None), "D is for accumulating")
    output = _product(_widened(A, None), trans_A, _widened(B, None), trans_B) * scales[0] * scales[1]
    if bias is not None and bias.shape != output.shape:
        card.unverified("fp8_gemm_v2 is tested only with a bias in the output's full shape")
    return sum((each for each in (bias, D) if each is not None), output).to(_wide(out_dtype))


def _attention_shapes(q, k, v, *_):
    return q.new_empty(*q.shape[:-1], v.shape[-1], dtype=torch.bfloat16), *_unused(q)


def _unused(q):
    """The softmax's statistics, the dropout seed and two maxima."""
    return [q.new_empty(1, dtype=torch.float32) for _ in range(5)]


@_operator(
    "(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal, "
    "bool requires_backward, str softmax_mode, SCALE d_scale_q, SCALE d_scale_k, SCALE d_scale_v, SCALE q_scale_s, "
    "SCALE q_scale_o, SCALE d_scale_s, bool is_amax_s, bool is_amax_0, Tensor? valid_seq_len, str seq_padding_type) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _attention_shapes,
    compiles_with_floats=False,
)
def fp8_sdpa_recomp_fwd(q, k, v, mask, p, scale, is_causal, requires_backward, softmax_mode, *rest):
    *scales, is_amax_s, is_amax_o, valid_seq_len, _ = rest
    d_scale_q, d_scale_k, d_scale_v, q_scale_s, q_scale_o, d_scale_s = scales
    if p or is_causal or requires_backward or is_amax_s or is_amax_o or q_scale_o or valid_seq_len is not None:
        raise NotImplementedError("the simulated card has only plain FP8 inference with a bf16 output")
    _require(softmax_mode == "none", "the FP8 softmax is always the fast one")
    if any(isinstance(each, torch.Tensor) and (each.shape, each.dtype) != ((1,), torch.float32) for each in scales):
        card.unverified("fp8_fused_sdpa is tested only with fp32 scales of shape [1]")
    scores = _widened(q, d_scale_q) @ _widened(k, d_scale_k).mT * scale
    if mask is not None:
        if (mask < -2e9).any() or not (mask > -1e4).any(-1).all():
            card.unverified("fp8_fused_sdpa is untested with -inf in a mask, and on a fully masked row")
        scores = scores + mask
    weights = _widened(_narrowed(scores.softmax(-1) * q_scale_s), d_scale_s)
    return (weights @ _widened(v, d_scale_v)).bfloat16(), *_unused(q)
