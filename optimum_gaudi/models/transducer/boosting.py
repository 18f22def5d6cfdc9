"""Hotwords inside the decoder's step: an automaton in tensors, so that another list needs no other graph."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

MOST_ARCS, MOST_ARCS_OF_A_NODE = 1 << 18, 512
UNITS_PER_NAT = 100
NOWHERE = 0
"""The node outside all phrases. It has no arcs."""


class Automaton(NamedTuple):
    """A node is a beginning of some phrase, and is named by the row of its first arc. All values are int32."""

    key: Hashable
    """Equal for equal lists."""
    starts: NDArray[Any]
    """`[V, 2]`: the node that each token leads to as the start of a phrase, and its bonus."""
    arcs: NDArray[Any]
    """`[N, 4]`: a node, a token that goes on from there, the node that it leads to, and its bonus."""


class Tables:
    """Room for so many automata, and before them an empty one. A step reads only the arcs of each row's own node."""

    def __init__(self, count: int, tokens: int, new: Any) -> None:
        """`new` makes an int32 tensor, which need not be initialised."""
        self._starts, self._arcs = new(count + 1, tokens, 2), new((count + 1) * MOST_ARCS, 4)
        self._starts[:1].zero_()
        self._arcs[:MOST_ARCS_OF_A_NODE].zero_()

    def load(self, table: Tensor, starts: Tensor, arcs: Tensor) -> None:
        """`arcs` must end in `MOST_ARCS_OF_A_NODE` rows of zeros, or more."""
        self._starts.index_copy_(0, table, starts[None])
        self._arcs.index_copy_(0, table * MOST_ARCS + torch.arange(len(arcs), device=arcs.device), arcs)

    def choose(self, logits: Tensor, table: Tensor, node: Tensor) -> tuple[Tensor, Tensor]:
        """The best token of each row with its bonus, and the node that it leads to."""
        first_node, first_bonus = self._starts.index_select(0, table).unbind(-1)
        score, token = (logits + first_bonus.float() / UNITS_PER_NAT).max(-1, keepdim=True)
        rows = torch.arange(MOST_ARCS_OF_A_NODE, dtype=torch.int32, device=node.device)
        window = self._arcs.index_select(0, ((table * MOST_ARCS + node)[:, None] + rows).flatten())
        owners, tokens, targets, bonuses = window.unflatten(0, (len(node), -1)).unbind(-1)
        is_own = (owners == node[:, None]) & (node[:, None] != NOWHERE)
        scores = logits.gather(1, tokens.long()) + bonuses.float() / UNITS_PER_NAT
        best, arc = torch.where(is_own, scores, -1e30).max(-1, keepdim=True)
        goes_on = best >= score
        return (
            torch.where(goes_on, tokens.gather(1, arc), token.int())[:, 0],
            torch.where(goes_on, targets.gather(1, arc), first_node.gather(1, token))[:, 0],
        )
