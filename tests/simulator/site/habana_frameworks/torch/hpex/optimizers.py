"""FusedAdamW, which differs from torch's in its defaults, its step count and where eps enters."""

import math

import torch
from simulated_gaudi.card import DocumentedError, card
from simulated_gaudi.settings import MISSING_KERNELS

from ..core import mark_step_if_lazy

if "FusedAdamW" in MISSING_KERNELS:
    raise ImportError("this bridge has no FusedAdamW")


class FusedAdamW(torch.optim.Optimizer):
    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0, bias_correction=True, moments_dtype=None
    ):
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options | {"bias_correction": bias_correction})

    @torch.no_grad()
    def step(self, closure=None):
        if torch.compiler.is_compiling():
            raise DocumentedError("FusedAdamW's step must not be compiled")
        card.events["FusedAdamW"] += 1
        for group in self.param_groups:
            if not group["params"]:
                card.unverified("an empty parameter group is reported to crash FusedAdamW")
            mark_step_if_lazy()
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            group["step"] = count = group.get("step", 0) + 1
            first, second = group["betas"]
            correction = math.sqrt(1 - second**count) / (1 - first**count)
            for weight in weights:
                self._update(weight, group, group["lr"] * (correction if group.get("bias_correction", True) else 1))
        mark_step_if_lazy()

    def _update(self, weight, group, step_size):
        if weight.device.type != "hpu" or weight.dtype not in (torch.float32, torch.bfloat16):
            raise DocumentedError("FusedAdamW takes fp32 or bf16 parameters on the card")
        state, (first, second) = self.state[weight], group["betas"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["exp_avg"].mul_(first).add_(weight.grad, alpha=1 - first)
        state["exp_avg_sq"].mul_(second).addcmul_(weight.grad, weight.grad, value=1 - second)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.addcdiv_(state["exp_avg"], state["exp_avg_sq"].sqrt() + group["eps"], value=-step_size)
