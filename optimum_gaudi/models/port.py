"""What every ported model shares: the class swap, its options, and the contract of a static head."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from ..backends import Backend, KernelOptions
from ..compat import PrivateModelHooks, attention_of
from ..errors import UsageError
from ..ops.lengths import mask_to_lengths
from ..temporary import temporarily
from .frontend import Frontend

Task = Literal["ctc", "seq2seq", "transducer", "classification", "speaker", "pretraining"]
FUSED_SDPA = "gaudi_fused_sdpa"
_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states")
_Forward = TypeVar("_Forward", bound=Callable[..., Any])


def passing_on(*names: str) -> Callable[[_Forward], _Forward]:
    """Name, in a forward's signature, keywords that its `**` takes. Trainer and `generate` drop those not named."""

    def name_them(forward: _Forward) -> _Forward:
        *named, rest = (signature := inspect.signature(forward)).parameters.values()
        added = (name for name in (*_OUTPUT_FLAGS, *names) if name not in signature.parameters)
        named += (inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in added)
        forward.__signature__ = signature.replace(parameters=[*named, rest])  # type: ignore[attr-defined]
        return forward

    return name_them


def alias(name: str) -> Any:
    """In a mixin's body: another name for a child, so that models which differ only in names share a forward."""
    return property(lambda module: getattr(module, name))


class Ported:
    """Mixed into a stock class to make its replacement. It adds no weights, so checkpoints stay stock."""

    exact_padding: bool = True
    kernel_options: KernelOptions = KernelOptions()
    heavy_layers: tuple[tuple[str, str | None], ...] = ()
    """The children that preparing for inference may swap, each with the activation that alone reads its output."""
    light_layers: tuple[str, ...] = ()
    """The linear layers and LSTMs among its children that may get a faster kernel, but never a narrower precision."""
    distance_layers: tuple[str, ...] = ()
    """The heavy layers whose input `[1, 2T, C]` is always the middle of one table, whatever the audio."""

    def adopt_children(self) -> None:
        """Finish the swap of this module, as for children whose stock class is too common for the port's table."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # The stock class supplies the children.

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class PortedModel(Ported, PrivateModelHooks):
    """A whole transformers model."""

    port: "Port"
    stands_alone = True
    """Whether building one by itself swaps it. If not, it is swapped only as part of another."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Reached by `type(model)(config)`, whose children would otherwise be stock.
        super().__init__(*args, **kwargs)
        self.port.swap(self)  # type: ignore[arg-type]

    @property
    def frontend(self) -> Frontend:
        return self.port.frontend(self.config)

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # Custom code has its checkpoint keys converted and its weights initialised differently.

    def set_use_kernels(self, *args: Any, **kwargs: Any) -> None:
        """Kernels come from the backend. Loading would switch on the Hub's, which refuse a Gaudi card."""

    def own_forward(self) -> AbstractContextManager[None]:
        """Set aside a runner that is serving `forward`, for calls that are not static."""
        is_served = getattr(self.forward, "is_runner", False)
        return temporarily(self, "forward", type(self).forward.__get__(self)) if is_served else nullcontext()  # type: ignore[attr-defined]

    def _as_requested(self, output: Any, return_dict: bool | None) -> Any:
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class StaticHead(PortedModel):
    """A model whose whole forward can be captured, with or without its loss."""

    # `**kwargs` alone would make Trainer assume that the loss is already scaled for accumulation.
    accepts_loss_kwargs = False
    task: Task | None = None
    """The commands' name for what it does, if any of them takes it."""
    head_layers: tuple[str, ...] = ()
    """The children that belong to the task and not to the backbone. The last makes the logits."""
    output_class: Any
    input_names: tuple[str, ...]
    """The keywords that change what `forward` computes."""
    fixed_inputs: Mapping[str, Any] = MappingProxyType({})
    """Keywords without which `forward` would not be static."""
    labels_per: str | None = None
    """One of "clip", "frame" or "token": how its labels are padded."""

    def layers_with_few_rows(self) -> list[nn.Module]:
        """Those that a call gives about a hundred rows or less, as a decoder's step does."""
        return []

    @classmethod
    def configure(cls, config: Any, settings: Mapping[str, Any]) -> None:
        """Write a recipe's flags into `config`. They have wav2vec2's names."""
        config.update(dict(settings))

    @classmethod
    def count_flops(cls, config: Any, samples: int) -> tuple[int, int]:
        """Of the matmuls and convolutions on one row: in the feature encoder, and after it."""
        raise UsageError(f"The benchmark's peers are not set up for {cls.__name__}. Choose wav2vec2 or Whisper.")

    def loss_is_static(self) -> bool:
        """Whether the loss can be part of the graph on the model's device."""
        return True

    def loss_from_logits(self, logits: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """The loss that `forward(**inputs)` returns, given its logits. Needed only if it is not always static."""
        raise NotImplementedError

    def describe_kernels(self, backend: Backend, with_loss: bool) -> str:
        if (attention := attention_of(self.config)) == FUSED_SDPA:
            attention = backend.kernels.describe_attention(self.kernel_options)
            if "Fused" in attention and any(getattr(module, "learns_its_mask", False) for module in self.modules()):
                attention += ", but torch SDPA wherever the position bias needs a gradient"
        return f"attention: {attention}"

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        """How many terms the loss of this batch on the host is the mean of; None if it is a sum."""
        raise NotImplementedError

    def has_idle_parameters(self) -> bool:
        """Whether a training step leaves some trainable parameter without a gradient."""
        return False

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        """Refuse values that a static forward cannot look at. Call it while the batch is on the host."""
        raise NotImplementedError


class FrameHead(StaticHead):
    """One on an encoder whose frames follow from the length of its input."""

    def frame_lengths(self, values: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        """Real frames per row `[B]`, or None when all are."""
        return None if attention_mask is None else self.frontend.frames(mask_to_lengths(attention_mask))

    def frames_in(self, inputs: Mapping[str, Any]) -> Tensor:
        """Real frames per row of a batch that is on the host."""
        values = inputs[self.frontend.input_name]
        frames = self.frame_lengths(values, inputs.get("attention_mask"))
        return self.frontend.frames(torch.tensor([values.shape[1]] * len(values))) if frames is None else frames.cpu()


@dataclass(frozen=True)
class Port:
    """The replacement classes of one model type."""

    models: tuple[type[nn.Module], ...]
    """Stock classes whose construction the adapter intercepts."""
    replacements: Mapping[type[nn.Module], type[nn.Module]]
    tasks: Mapping[Task, Any]
    """The stock class for each task that its heads declare."""
    frontend: type[Frontend]
    is_taken: Callable[[], bool]
    """Whether another package has claimed this model type."""

    @property
    def recognition_task(self) -> Task:
        """The one that turns speech into text."""
        writing: tuple[Task, ...] = ("seq2seq", "transducer")
        return next((task for task in writing if task in self.tasks), "ctc")

    def head(self, task: Task) -> Any:
        """The `StaticHead` class for `task`."""
        return self.replacements[self.tasks[task]]

    def has_head(self, config: Any, task: Task) -> bool:
        """Whether the checkpoint of `config` was saved with that head."""
        ending = "For" + self.tasks[task].__name__.partition("For")[2]
        return any(name.endswith(ending) for name in config.architectures or ())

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


def build_port(
    parts: Mapping[Any, type[Ported]],
    frontend: type[Frontend],
    home: str,
    is_taken: Callable[[], bool] = bool,
    beside: Port | None = None,
) -> Port:
    """Mix each part into its stock class. The results live in the module `home`, where pickle finds them.

    Each keeps its stock class's name: transformers writes that name into `architectures`, and looks models up by it.
    The replacements of the port that it is `beside`, as for a shared encoder, serve it too.
    """
    replacements: dict[Any, Any] = dict(beside.replacements) if beside else {}
    for stock, part in parts.items():
        replacements[stock] = type(stock.__name__, (part, stock), {"__module__": home, "__doc__": stock.__doc__})
        setattr(sys.modules[home], stock.__name__, replacements[stock])
    models = [stock for stock, part in parts.items() if issubclass(part, PortedModel)]
    tasks = {part.task: stock for stock, part in parts.items() if issubclass(part, StaticHead) and part.task}
    standing_alone = tuple(stock for stock in models if replacements[stock].stands_alone)
    port = Port(standing_alone, replacements, tasks, frontend, is_taken)
    for stock in models:
        replacements[stock].port = port
    return port


def ported_modules(model: nn.Module) -> list[Ported]:
    return [module for module in model.modules() if isinstance(module, Ported)]


def static_head(model: nn.Module) -> Any | None:
    """The `StaticHead` that `model` is, or that PEFT wraps; None for any other model."""
    return head if isinstance(head := unwrapped(model), StaticHead) else None


def head_is_tied(model: Any) -> bool:
    """As a decoder's is to its embeddings. Also for a model without a port."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def unwrapped(model: Any) -> Any:
    """The transformers model that `model` is, or that PEFT wraps."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model
