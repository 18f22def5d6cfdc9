"""What every ported model shares: the class swap, its options, and the contract of a static head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..backends import KernelOptions


class Ported:
    """Mixin of every replacement class. Instances hold options, never tensors, so checkpoints stay stock."""

    exact_padding: bool = True
    kernel_options: KernelOptions = KernelOptions()

    def adopt_children(self) -> None:
        """Swap children whose stock class is too common for the port's table."""


class StaticHead(Ported):
    """A model whose whole forward can be captured, with or without its loss."""

    output_class: Any
    input_names: tuple[str, ...]
    """The keywords that change what `forward` computes."""

    def loss_is_static(self) -> bool:
        """Whether the loss can be part of the graph on the model's device."""
        raise NotImplementedError

    def loss_from_logits(self, logits: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """The loss that `forward(**inputs)` returns, given its logits."""
        raise NotImplementedError

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        """How many terms the loss of this batch on the host is the mean of; None if it is a sum."""
        raise NotImplementedError

    def has_idle_parameters(self) -> bool:
        """Whether a training step leaves some trainable parameter without a gradient."""
        raise NotImplementedError

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        """Refuse values that a static forward cannot look at. Call it while the batch is on the host."""
        raise NotImplementedError


@dataclass(frozen=True)
class Port:
    """The replacement classes of one model type."""

    models: tuple[type[nn.Module], ...]
    """Stock classes whose construction the adapter intercepts."""
    replacements: Mapping[type[nn.Module], type[nn.Module]]

    def covers(self, module: nn.Module) -> bool:
        """Whether `module` is exactly one of the supported models, swapped or not."""
        return any(type(module) in (model, self.replacements[model]) for model in self.models)

    def swap(self, model: nn.Module) -> None:
        """Give every stock module in `model` its replacement class. Weights, hooks and names stay."""
        options = KernelOptions.from_environment()
        for module in model.modules():
            if replacement := self.replacements.get(type(module)):
                module.__class__ = replacement
                assert isinstance(module, Ported)
                module.kernel_options = options
                module.adopt_children()


def ported_modules(model: nn.Module) -> list[Ported]:
    return [module for module in model.modules() if isinstance(module, Ported)]


def static_head(model: nn.Module) -> Any | None:
    """The `StaticHead` that `model` is, or that PEFT wraps; None for any other model."""
    return head if isinstance(head := unwrapped(model), StaticHead) else None


def unwrapped(model: Any) -> Any:
    """The transformers model that `model` is, or that PEFT wraps."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
