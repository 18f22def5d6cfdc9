"""FusedSDPA, its FP8 form and CTCLoss, with the real signatures and assertions."""

import torch
from simulated_gaudi import kernels
from simulated_gaudi.card import DocumentedError, card
from simulated_gaudi.settings import MISSING_KERNELS

from .. import hpu


def _require(condition, message):
    if not condition:
        raise DocumentedError(message)


class FusedSDPA(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx,
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
    ):
        training = q.requires_grad or k.requires_grad or v.requires_grad
        recompute = (
            hpu.recompute_sdp_enabled() if recompute_mode is None else recompute_mode
        ) and not return_attn_probs
        _require(isinstance(softmax_mode, str), "softmax_mode is a string; 'None' is the exact softmax")
        mode = softmax_mode.lower()
        _require(mode in ("none", "fast", "fp32"), "unknown softmax_mode")
        _require(q.device.type == "hpu", "FusedSDPA needs tensors on the card")
        _require(q.dtype in (torch.float32, torch.bfloat16), "FusedSDPA takes fp32 or bf16")
        _require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
        _require(attn_mask is None or attn_mask.dtype in (torch.bool, q.dtype), "the mask must be bool or in q's dtype")
        _require(mode != "fast" or is_causal or not training, "fast softmax is inference-only unless causal")
        _require(mode != "fp32" or (not training and q.dtype == torch.bfloat16), "fp32 softmax is for bf16 inference")
        _require(valid_seq_len is None or (is_causal and not training), "valid_seq_len is for causal inference")
        _require(not (return_attn_probs and training), "return_attn_probs is inference-only")
        _require(not (return_dropout_mask and recompute), "return_dropout_mask needs recompute off")
        if attn_mask is not None and is_causal:
            card.unverified("FusedSDPA is untested with both a mask and is_causal")
        if attn_mask is not None and attn_mask.dtype == torch.bool and (training or not recompute):
            card.unverified("FusedSDPA is tested with a bool mask only in inference with recompute on")
        if attn_mask is not None and attn_mask.ndim == q.ndim and len(attn_mask) != len(q):
            card.unverified("FusedSDPA is tested only with a mask for each row of the batch")
        if valid_seq_len is not None or return_attn_probs or return_dropout_mask:
            raise NotImplementedError("the simulated card returns the output only, over the whole sequence")

        ctx.scale = q.shape[-1] ** -0.5 if scale is None else scale
        variant = f"{mode}, recompute" if recompute else mode
        output, probabilities, kept = kernels.sdpa(q, k, v, attn_mask, dropout_p, is_causal, ctx.scale, variant)
        ctx.save_for_backward(q, k, v, probabilities, kept)
        return output

    @staticmethod
    def backward(ctx, grad):
        gradients = kernels.sdpa_backward(grad, *ctx.saved_tensors, ctx.scale)
        return gradients + (None,) * 10


def fp8_fused_sdpa(
    q,
    k,
    v,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    softmax_mode="None",
    d_scale_q=None,
    d_scale_k=None,
    d_scale_v=None,
    q_scale_s=None,
    q_scale_o=None,
    d_scale_s=None,
    is_amax_s=False,
    is_amax_o=False,
    valid_seq_len=None,
    seq_padding_type="left",
    recompute=None,
):
    _require(recompute, "without recompute, non-causal FP8 attention gives wrong results")
    if attn_mask is not None and (attn_mask.dtype != torch.bfloat16 or len(attn_mask) != len(q)):
        card.unverified("fp8_fused_sdpa is tested only with an additive bf16 mask for each row")
    scale, learns = q.shape[-1] ** -0.5 if scale is None else scale, any(each.requires_grad for each in (q, k, v))
    # The scales go on as they came, a None among them too. They fit an overload only as six tensors or six floats.
    output, *_, amax_s, amax_o = torch.ops.hpu.fp8_sdpa_recomp_fwd(
        *(q, k, v, attn_mask, dropout_p, scale, is_causal, learns, softmax_mode.lower()),
        *(d_scale_q, d_scale_k, d_scale_v, q_scale_s, q_scale_o, d_scale_s),
        *(is_amax_s, is_amax_o, valid_seq_len, seq_padding_type.lower()),
    )
    return output, amax_s, amax_o


class CTCLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, log_probs, targets, input_lengths, target_lengths, blank=0, reduction="mean", zero_infinity=False):
        for tensor in (log_probs, targets, input_lengths, target_lengths):
            _require(isinstance(tensor, torch.Tensor), "CTCLoss takes its lengths as tensors")
            _require(tensor.device.type == "hpu", "CTCLoss needs all four tensors on the card")
        _require(log_probs.dtype == torch.float32, "CTCLoss takes fp32 log-probabilities")
        _require(targets.dtype in (torch.int32, torch.int64), "targets must be int32 or int64")
        _require(reduction in ("none", "mean", "sum"), "unknown reduction")
        if input_lengths.dtype != torch.int64 or target_lengths.dtype != torch.int64:
            card.unverified("CTCLoss is tested only with int64 lengths")
        loss, gradient = kernels.ctc(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(ctx, grad):
        return (ctx.saved_tensors[0] * grad.reshape(-1, 1),) + (None,) * 6


for _name in MISSING_KERNELS & {"FusedSDPA", "fp8_fused_sdpa", "CTCLoss"}:
    del globals()[_name]
