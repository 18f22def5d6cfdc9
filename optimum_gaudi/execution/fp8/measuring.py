"""Measuring a model's layers: how large their inputs get, and what rounding them to FP8 does to its predictions."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...backends import backend_of
from ...backends.fp8 import Fp8Kernels
from ...backends.layers import is_plain
from ...errors import UsageError
from ...models.attention import MultiHead
from ...temporary import temporarily
from ..precisions import FP8_TARGETS
from ..preparation import attention_name, heavy_layers
from .layers import attention_kernel, linear_kernel
from .measurements import ATTENTION, LINEAR, Layer, Measurements, weights_digest

Example = Mapping[str, Tensor]
"""One row of a model's inputs, with no padding."""
_Watcher = Callable[[str, tuple[Any, ...], Tensor], Tensor]
_EXAMPLES_FOR_HARM = 32
# That of a squared normal number, whose mean is 1.
_MEDIAN_OF_SQUARE = 0.455


class Measurer:
    """Each call adds to what the earlier ones found."""

    def __init__(self, model: Any) -> None:
        self._model, self._backend = model, backend_of(next(model.parameters()))
        self._digest: str | None = None

    def __call__(self, examples: Sequence[Example], audio_seconds: float) -> Measurements:
        if self._digest != (digest := weights_digest(self._model)):
            self._start(digest)
        self._seconds += audio_seconds
        for example in examples:
            with torch.no_grad(), self._watched(self._note_maxima):
                self._logits(example)
            self._backend.mark_step()
        layers = {name: self._layer(name) for name in self._maxima}
        self._check(Measurements(digest, self._seconds, layers), lambda layer: layer.maxima)
        with torch.inference_mode(False), torch.enable_grad():
            for example in examples[:: -(-len(examples) // _EXAMPLES_FOR_HARM)]:
                self._note_harm(example, layers)
        for name, layer in layers.items():
            for target in FP8_TARGETS:
                errors, outputs, harms = zip(*self._samples[name, target], strict=True)
                layer.error[target] = math.sqrt(sum(errors) / (sum(outputs) or 1))
                # Not the mean: where attention is nearly hard, some gradients are huge, and hold only for tiny steps.
                layer.harm[target] = statistics.median(harms) / _MEDIAN_OF_SQUARE
        return self._check(
            Measurements(digest, self._seconds, layers), lambda layer: [*layer.error.values(), *layer.harm.values()]
        )

    def _start(self, digest: str) -> None:
        self._digest, self._seconds = digest, 0.0
        self._linear = {name: each for name, each in heavy_layers(self._model) if isinstance(each, nn.Linear)}
        self._linear = {name: each for name, each in self._linear.items() if is_plain(each)}
        # A decoder's step has one query, so casting all its keys would cost more than it saves.
        self._attention = {
            attention_name(name): not getattr(each, "is_decoder", False)
            for name, each in self._model.named_modules()
            if isinstance(each, MultiHead)
        }
        self._maxima: dict[str, Tensor] = {}
        self._products = Counter[str]()
        self._samples: dict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
        self._signs = torch.Generator().manual_seed(0)

    def _is_candidate(self, name: str) -> bool:
        return name in self._linear or self._attention.get(name, False)

    def _note_maxima(self, name: str, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        if name in self._attention:
            self._products[name] += 2 * output.numel() * inputs[1].shape[2]
        else:
            self._products[name] += output.numel() * self._model.get_submodule(name).weight.shape[1:].numel()
        if self._is_candidate(name):
            maxima = torch.stack([each.abs().max().float() for each in inputs[:3]])
            self._maxima[name] = torch.maximum(self._maxima.get(name, maxima), maxima)
        return output

    def _layer(self, name: str) -> Layer:
        maxima, share = self._maxima[name].tolist(), self._products[name] / self._products.total()
        if name in self._attention:
            return Layer(ATTENTION, maxima, share)
        return Layer(LINEAR, [*maxima, self._linear[name].weight.detach().abs().max().item()], share)

    def _note_harm(self, example: Example, layers: Mapping[str, Layer]) -> None:
        """To first order, so that one backward pass serves every layer.

        A small change `d` of the logits moves the predictions by a divergence of `d F d / 2`, where F is their Fisher
        matrix. That is the mean of `(v d) ** 2 / 2` over random `v` with covariance F, and backpropagating `v` turns
        `v d` into a product with the change of any layer's output.
        """
        seen: list[tuple[str, tuple[Any, ...], Tensor]] = []

        def keep(name: str, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
            if name in layers:
                seen.append((name, inputs, output := output if output.requires_grad else output.requires_grad_()))
            return output if seen else output.detach()

        with self._watched(keep):
            logits = self._logits(example)
        probabilities = logits.detach().cpu().float().softmax(-1)
        entropy = torch.special.entr(probabilities).sum().clamp(min=1e-20)
        probe = probabilities.sqrt() * (2 * torch.randint(2, logits.shape, generator=self._signs) - 1)
        probe -= probabilities * probe.sum(-1, keepdim=True)
        gradients = torch.autograd.grad(logits, [output for *_, output in seen], probe.to(logits))
        # On the host, as a card can show only its own generation's arithmetic.
        for (name, inputs, output), gradient in zip(seen, gradients, strict=True):
            on_host = [each.detach().cpu() if isinstance(each, Tensor) else each for each in inputs]
            exact, gradient = output.detach().cpu().float(), gradient.cpu().float()
            for target in FP8_TARGETS:
                change = self._in_fp8(name, layers[name], target, on_host) - exact
                sample = change.square().sum(), exact.square().sum(), (gradient * change).sum().square() / 2 / entropy
                self._samples[name, target].append(tuple(map(float, sample)))

    def _in_fp8(self, name: str, measured: Layer, target: str, inputs: Sequence[Any]) -> Tensor:
        if measured.kind == ATTENTION:
            return attention_kernel(Fp8Kernels(target), measured)(*inputs)
        layer = self._linear[name]
        product = linear_kernel(Fp8Kernels(target), measured, layer.weight.detach().cpu())(*inputs)
        return product if layer.bias is None else product + layer.bias.detach().cpu()

    def _logits(self, example: Example) -> Tensor:
        model = self._model
        inputs = {name: each.to(model.device, copy=True) for name, each in example.items()}
        if model.frontend.has_fixed_window:  # A waveform keeps its precision up to the first norm.
            inputs[model.frontend.input_name] = inputs[model.frontend.input_name].to(model.dtype)
        return type(model).forward(model, **inputs, **model.fixed_inputs, return_dict=True).logits

    @contextmanager
    def _watched(self, watcher: _Watcher) -> Iterator[None]:
        """`watcher` sees every product of the model, and gives the output to go on with."""

        def attend(
            name: str, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float
        ) -> Tensor:
            output = self._backend.kernels.attention(query, key, value, mask, 0.0, scale, False, module.kernel_options)
            return watcher(attention_name(name), (query, key, value, mask, scale), output)

        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                if isinstance(module, nn.Linear | nn.Conv1d):
                    stack.enter_context(module.register_forward_hook(lambda _, *call, name=name: watcher(name, *call)))
                elif isinstance(module, MultiHead):
                    stack.enter_context(temporarily(module, "attention_kernel", partial(attend, name, module)))
            yield

    def _check(self, found: Measurements, figures: Callable[[Layer], list[float]]) -> Measurements:
        for name, layer in found.layers.items():
            if not all(map(math.isfinite, figures(layer))):
                self._digest = None
                raise UsageError(f"The model gives infinity or NaN around {name}. Choose a checkpoint that does not.")
        return found
