"""Sampling on the device, from a generator of each slot's own, so that no draw depends on a neighbour."""

import torch
from torch import Tensor

# Wichmann and Hill's three congruences. Their products stay below 2**24, so even fp32 would hold them.
_FACTORS, _MODULI = (171, 172, 170), (30269, 30307, 30323)


def seed_state(seed: int) -> list[int]:
    """The state of one generator. `seed` is already well mixed, as a checksum is."""
    return [seed % (modulus - 1) + 1 for modulus in _MODULI]


class Sampler:
    def __init__(self, device: torch.device) -> None:
        self._factors, self._moduli = (torch.tensor(each, dtype=torch.int32).to(device) for each in (_FACTORS, _MODULI))

    def __call__(self, scores: Tensor, temperature: Tensor, state: Tensor) -> Tensor:
        """One token `[S, 1]` from each row of `scores` `[S, V]`. The generators' `state` `[S, 3]` is advanced."""
        product = state * self._factors
        state.copy_(product - product // self._moduli * self._moduli)
        draw = (state.float() / self._moduli.float()).sum(-1, keepdim=True)
        shares = (scores / temperature.clamp(min=1e-3)).softmax(-1).cumsum(-1)
        below = (shares < (draw - draw.floor()) * shares[:, -1:]).float().sum(-1, keepdim=True)
        return below.long().clamp(max=scores.shape[-1] - 1)
