import torch
from simulated_gaudi.card import card
from simulated_gaudi.settings import MISSING_KERNELS

from ..core import mark_step_if_lazy

if "FusedClipNorm" in MISSING_KERNELS:
    raise ImportError("this bridge has no FusedClipNorm")


class FusedClipNorm:
    def __init__(self, parameters, max_norm):
        self.dtype = next(iter(parameters), torch.zeros(())).dtype
        self.max_norm = torch.full((1,), max_norm, dtype=self.dtype, device="hpu")

    def clip_norm(self, parameters):
        """The total norm with shape [1], or a scalar on the host when there are no gradients."""
        card.events["FusedClipNorm"] += 1
        mark_step_if_lazy()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:
            return torch.tensor(0.0)
        if any(gradient.dtype != self.dtype for gradient in gradients):
            card.unverified("FusedClipNorm assumes the first parameter's dtype for all")
        total = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt().reshape(1)
        factor = (self.max_norm / (total + 1e-6)).clamp(max=1)[0]
        for gradient in gradients:
            gradient.mul_(factor)
        mark_step_if_lazy()
        return total
