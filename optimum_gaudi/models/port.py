"""What every ported model shares: the class swap, its options, and the contract of a static head."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..backends import KernelOptions


class Ported:
    """Mixed into a stock class to make its replacement. It adds no weights, so checkpoints stay stock."""

    exact_padding: bool = True
    kernel_options: KernelOptions = KernelOptions()

    def adopt_children(self) -> None:
        """Finish the swap of this module, as for children whose stock class is too common for the port's table."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # The stock class supplies the children.

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class PortedModel(Ported):
    """A whole transformers model."""

    port: "Port"
    stands_alone = True
    """Whether building one by itself swaps it. If not, it is swapped only as part of another."""
    _supports_sdpa = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Reached by `type(model)(config)`, whose children would otherwise be stock.
        super().__init__(*args, **kwargs)
        self.port.swap(self)  # type: ignore[arg-type]

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return True  # Stock decides by searching the source of the class's module.

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # Custom code has its checkpoint keys converted and its weights initialised differently.

    def set_use_kernels(self, *args: Any, **kwargs: Any) -> None:
        """Kernels come from the backend. Loading would switch on the Hub's, which refuse a Gaudi card."""

    @contextmanager
    def own_forward(self) -> Iterator[None]:
        """Set aside a runner that is serving `forward`, for calls that are not static."""
        served = vars(self).pop("forward") if getattr(vars(self).get("forward"), "is_runner", False) else None
        try:
            yield
        finally:
            if served is not None:
                self.forward = served

    def _as_requested(self, output: Any, return_dict: bool | None) -> Any:
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class StaticHead(PortedModel):
    """A model whose whole forward can be captured, with or without its loss."""

    # `**kwargs` alone would make Trainer assume that the loss is already scaled for accumulation.
    accepts_loss_kwargs = False
    output_class: Any
    input_names: tuple[str, ...]
    """The keywords that change what `forward` computes."""
    fixed_inputs: Mapping[str, Any] = MappingProxyType({})
    """Keywords without which `forward` would not be static."""
    labels_per: str | None = None
    """One of "clip", "frame" or "token": how its labels are padded."""

    def loss_is_static(self) -> bool:
        """Whether the loss can be part of the graph on the model's device."""
        return True

    def loss_from_logits(self, logits: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """The loss that `forward(**inputs)` returns, given its logits. Needed only if it is not always static."""
        raise NotImplementedError

    def describe_loss(self, backend: Any) -> str | None:
        """Its kernel, where there is a choice."""
        return None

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
    is_taken: Callable[[], bool] = bool
    """Whether another package has claimed this model type."""

    def covers(self, module: nn.Module) -> bool:
        """Whether `module` is exactly one of the supported models, swapped or not."""
        return any(type(module) in (model, self.replacements[model]) for model in self.models) and not self.is_taken()

    def swap(self, model: nn.Module) -> None:
        """Give every stock module in `model` its replacement class. Weights, hooks and names stay."""
        options = KernelOptions.from_environment()
        for module in model.modules():
            if replacement := self.replacements.get(type(module)):
                module.__class__ = replacement
                assert isinstance(module, Ported)
                module.kernel_options = options
                module.adopt_children()


def build_port(parts: Mapping[Any, type[Ported]], home: str) -> Port:
    """Mix each part into its stock class. The results live in the module `home`, where pickle finds them.

    Each keeps its stock class's name: transformers writes that name into `architectures`, and looks models up by it.
    """
    replacements: dict[Any, Any] = {}
    for stock, part in parts.items():
        replacements[stock] = type(stock.__name__, (part, stock), {"__module__": home, "__doc__": stock.__doc__})
        setattr(sys.modules[home], stock.__name__, replacements[stock])
    models = [stock for stock, part in parts.items() if issubclass(part, PortedModel)]
    port = Port(tuple(stock for stock in models if replacements[stock].stands_alone), replacements)
    for stock in models:
        replacements[stock].port = port
    return port


def ported_modules(model: nn.Module) -> list[Ported]:
    return [module for module in model.modules() if isinstance(module, Ported)]


def static_head(model: nn.Module) -> Any | None:
    """The `StaticHead` that `model` is, or that PEFT wraps; None for any other model."""
    return head if isinstance(head := unwrapped(model), StaticHead) else None


def unwrapped(model: Any) -> Any:
    """The transformers model that `model` is, or that PEFT wraps."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
