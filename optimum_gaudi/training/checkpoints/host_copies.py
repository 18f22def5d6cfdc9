"""Saving from the host. In eager mode a card may hold a convolution's tensors permuted, which `torch.save` fails on."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only


def state_on_the_host(owner: Optimizer | nn.Module) -> AbstractContextManager[Any]:
    """Inside, `owner.state_dict()` gives copies on the host. The tensors that train stay where they are."""

    def copy(_: Any, state: dict[str, Any], *__: Any) -> None:
        state.update(tree_map_only(Tensor, Tensor.cpu, dict(state)))

    return owner.register_state_dict_post_hook(copy)
