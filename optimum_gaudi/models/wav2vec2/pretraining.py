"""The contrastive task: telling a masked frame's quantised features from those of the clip's other masked frames."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2ForPreTrainingOutput

from ...backends import backend_of
from ...errors import UsageError
from ...ops.classes import is_class
from ...ops.contrastive import contrastive_loss, perplexity, sample_negatives_in_rows
from ...ops.lengths import full_lengths, lengths_to_mask
from ...ops.precision import at_least_float32, full_precision
from ..masking import sample_mask
from ..port import Ported, passing_on
from .backbone import Head
from .geometry import encoder_lengths, sample_lengths


@dataclass
class PreTrainingOutput(Wav2Vec2ForPreTrainingOutput):
    masked_frames: Tensor | None = None
    correct_frames: Tensor | None = None
    """Those whose target scored above every negative with other codes, and that had such a negative."""


class GumbelVectorQuantizer(Ported):
    """Its temperature is mirrored in a tensor that is updated in place, so a replayed graph sees it anneal."""

    def adopt_children(self) -> None:
        # No buffer: loading and sharding would each reset or cast it in their own way.
        self._temperature = torch.tensor(float(self.temperature), dtype=torch.float32, device="cpu")
        self._follow_the_weights()

    @property
    def temperature(self) -> float:
        return self.__dict__["temperature"]

    @temperature.setter
    def temperature(self, value: float) -> None:
        self.__dict__["temperature"] = value
        self._follow_the_weights()
        self._temperature.copy_(torch.tensor(float(value)))

    def forward(
        self, hidden_states: Tensor, mask_time_indices: Tensor | None = None, return_codes: bool = False
    ) -> tuple[Tensor, ...]:
        """Codevectors `[B, T, D]` and the perplexity over the masked frames; on request the codes `[B, T, G]`."""
        logits = self.weight_proj(hidden_states).unflatten(-1, (self.num_groups, self.num_vars))
        with full_precision(logits.device):
            scores = at_least_float32(logits)
            if self.training:
                noisy = (scores + backend_of(scores).kernels.gumbel_noise(scores)) / self._temperature
                codes, soft = noisy.argmax(-1), noisy.softmax(-1)
                choice = is_class(codes, self.num_vars).to(soft.dtype) + (soft - soft.detach())
            else:
                codes = scores.argmax(-1)
                choice = is_class(codes, self.num_vars).to(scores.dtype)
            usage = perplexity(scores.softmax(-1) if self.training else choice, mask_time_indices)
        # A matmul per group. Stock first multiplies every frame with every codevector.
        codebook = self.codevectors.reshape(self.num_groups, self.num_vars, -1)
        chosen = torch.bmm(choice.flatten(0, 1).transpose(0, 1).to(codebook.dtype), codebook)
        vectors = chosen.transpose(0, 1).reshape(*hidden_states.shape[:2], -1)
        if codebook.dtype != self.weight_proj.weight.dtype:  # It stays fp32 in a model that is built in another dtype.
            vectors = vectors.to(logits.dtype)
        return (vectors, usage, codes) if return_codes else (vectors, usage)

    def _apply(self, change: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        super()._apply(change, *args, **kwargs)  # type: ignore[misc]
        self._follow_the_weights()
        return self

    def _follow_the_weights(self) -> None:
        if not self.codevectors.is_meta:
            self._temperature = self._temperature.to(self.codevectors.device)


class ForPreTraining(Head):
    task = "pretraining"
    output_class = PreTrainingOutput
    input_names = (
        "input_values",
        "attention_mask",
        "mask_time_indices",
        "sampled_negative_indices",
        "return_loss",
        "output_statistics",
        "output_attentions",
        "output_hidden_states",
    )

    @passing_on()
    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        mask_time_indices: Tensor | None = None,
        sampled_negative_indices: Tensor | None = None,
        *,
        return_loss: bool | None = None,
        output_statistics: bool = False,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> PreTrainingOutput | tuple[Any, ...]:
        """In training, or with `return_loss`, whichever of the mask and the negatives is not given is drawn."""
        config, draws = self.config, self.training if return_loss is None else return_loss
        if sampled_negative_indices is not None and mask_time_indices is None:
            raise UsageError("sampled_negative_indices belong to a mask. Pass mask_time_indices too, or neither.")
        if draws and (config.add_adapter or not config.apply_spec_augment):
            raise UsageError(
                "Pretraining needs masking and one output per frame. Set apply_spec_augment, unset add_adapter."
            )
        real, mask = self._masks(input_values, attention_mask, mask_time_indices, draws)
        negatives = None
        if sampled_negative_indices is not None:
            negatives = _within_rows(torch.as_tensor(sampled_negative_indices, device=real.device), real.shape)
        elif draws and mask is not None:
            mask = mask & (mask.sum(-1, keepdim=True, dtype=torch.int32) > 1)  # A lone frame has no negative.
            negatives = sample_negatives_in_rows(mask, config.num_negatives)

        encoded = self.base_model(input_values, attention_mask, mask_time_indices=mask, return_dict=True, **kwargs)
        predicted = self.project_hid(encoded.last_hidden_state)
        counted = real if mask is None and self.exact_padding else mask
        vectors, usage, codes = self.quantizer(self.dropout_features(encoded.extract_features), counted, True)
        targets = self.project_q(vectors)

        losses = {}
        if negatives is not None and mask is not None:
            with full_precision(targets.device):
                contrast, correct = contrastive_loss(
                    predicted, targets, codes, negatives, mask, config.contrastive_logits_temperature
                )
                masked, size = mask.float().sum(), config.num_codevector_groups * config.num_codevectors_per_group
                diversity = (size - usage) / size * masked
                loss = contrast + config.diversity_loss_weight * diversity
            losses = {"loss": loss, "contrastive_loss": contrast, "diversity_loss": diversity}
            if output_statistics:
                losses.update(masked_frames=masked, correct_frames=correct)
        output = self.output_class(
            projected_states=predicted,
            projected_quantized_states=targets,
            codevector_perplexity=usage,
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
            **losses,
        )
        return self._as_requested(output, return_dict)

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        return None

    def has_idle_parameters(self) -> bool:
        return self.base_model.encoder.has_idle_parameters

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        negatives, mask = inputs.get("sampled_negative_indices"), inputs.get("mask_time_indices")
        if isinstance(negatives, Tensor) and isinstance(mask, Tensor):
            within = _within_rows(negatives, mask.shape)[mask.bool()]
            if ((within < 0) | (within >= mask.shape[1])).any():
                raise UsageError("A negative belongs to another clip. Draw each clip's negatives from its own frames.")

    def _masks(self, values: Tensor, mask: Tensor | None, given: Tensor | None, draws: bool) -> tuple[Tensor, Any]:
        """The real frames and the masked ones, both `[B, T]`."""
        samples, (rows, width) = sample_lengths(self.config, values, mask), values.shape
        for kernel, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            width = max((width - kernel) // stride + 1, 1)
        lengths = full_lengths(rows, width, values.device) if samples is None else encoder_lengths(self.config, samples)
        real = lengths_to_mask(lengths, width)
        if given is not None:
            given = torch.as_tensor(given, device=real.device).bool()
            return real, given & real if self.exact_padding else given
        return real, sample_mask(self.config, "time", real, width, lengths, self.exact_padding) if draws else None


def _within_rows(indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Stock counts frames through the whole batch."""
    rows, frames = shape
    starts = torch.arange(0, rows * frames, frames, dtype=torch.int32, device=indices.device)
    return indices.reshape(rows, frames, -1).int() - starts[:, None, None]
