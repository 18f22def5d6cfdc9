"""One class per clip, or per frame."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutput, TokenClassifierOutput

from ...compat import LAYER_SUMS_REVEAL_HIDDEN_STATES
from ...errors import UsageError
from ...ops.classes import cross_entropy
from ...ops.lengths import lengths_to_mask
from ...ops.pooling import mean_over_time
from ...ops.precision import at_least_float32, full_precision
from ..port import passing_on
from .backbone import Head


class Classifier(Head):
    """Reads the last layer, or a learnt sum of all."""

    labels_per = "clip"

    @passing_on()
    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        output_hidden_states: Any = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """A row with no frames, or with the label -100, has no loss and does not count in the mean."""
        weighted = self.config.use_weighted_layer_sum
        wanted = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        encoded = self.base_model(
            input_values, attention_mask, output_hidden_states=weighted or wanted, return_dict=True, **kwargs
        )
        hidden = encoded.last_hidden_state
        if weighted:
            with full_precision(hidden.device):
                weights = at_least_float32(self.layer_weights).softmax(-1)
                hidden = sum(weights[layer] * state for layer, state in enumerate(encoded.hidden_states))
        output = self.output_class(
            **self._classify(hidden, self.frame_lengths(input_values, attention_mask), labels),
            hidden_states=encoded.hidden_states if wanted or LAYER_SUMS_REVEAL_HIDDEN_STATES else None,
            attentions=encoded.attentions,
        )
        return self._as_requested(output, return_dict)

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        labelled = inputs["labels"].flatten().cpu() >= 0 if "labels" in inputs else True
        return int(((self.frames_in(inputs) >= self.fewest_frames()) & labelled).sum())

    def fewest_frames(self) -> int:
        """That a clip needs to be classified."""
        return 1

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        labels, classes = inputs.get("labels"), self.config.num_labels
        if isinstance(labels, Tensor) and (wrong := (labels >= classes) | ((labels < 0) & (labels != -100))).any():
            raise UsageError(
                f"The label {labels[wrong][0]} is not one of the model's {classes} classes. "
                "Count labels from 0, and load the model with num_labels."
            )

    def _classify(self, hidden: Tensor, frames: Tensor | None, labels: Tensor | None) -> dict[str, Tensor | None]:
        raise NotImplementedError

    def _clip_labels(self, labels: Tensor, frames: Tensor | None, device: torch.device) -> Tensor:
        labels = labels.flatten().to(device)
        return labels if frames is None else torch.where(frames >= self.fewest_frames(), labels, -100)


class ForSequenceClassification(Classifier):
    task = "classification"
    head_layers = ("projector", "classifier")
    output_class = SequenceClassifierOutput

    def _classify(self, hidden: Tensor, frames: Tensor | None, labels: Tensor | None) -> dict[str, Tensor | None]:
        projected = self.projector(hidden)
        logits = self.classifier(mean_over_time(projected, frames).to(projected.dtype))
        loss = None if labels is None else cross_entropy(logits, self._clip_labels(labels, frames, logits.device))
        return {"loss": loss, "logits": logits}


class ForAudioFrameClassification(Classifier):
    """Labels are one-hot, `[B, T, classes]`. The loss is the mean over real frames."""

    output_class = TokenClassifierOutput
    labels_per = "frame"

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        return int(self.frames_in(inputs if self.exact_padding else {**inputs, "attention_mask": None}).sum())

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        """Any values will do: the largest of a frame is its class."""

    def _classify(self, hidden: Tensor, frames: Tensor | None, labels: Tensor | None) -> dict[str, Tensor | None]:
        logits = self.classifier(hidden)
        if labels is None:
            return {"logits": logits}
        if labels.numel() != logits.numel():
            raise UsageError(f"The labels are {tuple(labels.shape)}. Give one-hot labels of {tuple(logits.shape)}.")
        classes = labels.to(logits.device).reshape(logits.shape).float().argmax(-1)
        if frames is not None and self.exact_padding:
            classes = torch.where(lengths_to_mask(frames, logits.shape[1]), classes, -100)
        return {"loss": cross_entropy(logits, classes), "logits": logits}
