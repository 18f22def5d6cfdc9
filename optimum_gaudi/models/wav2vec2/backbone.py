"""The model without a head, and what all its heads share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import Wav2Vec2BaseModelOutput

from ...ops.lengths import lengths_to_mask
from ..port import PortedModel, StaticHead
from .geometry import adapter_strides, encoder_lengths, min_samples, output_lengths, sample_lengths
from .masking import spec_augment


class _WaveformModel(PortedModel):
    def get_input_embeddings(self) -> None:
        """Audio has none. Stock raises, which stops FSDP2 and peft."""

    def get_output_embeddings(self) -> None:
        """So there is nothing to tie a head to."""

    def enable_input_require_grads(self) -> None:
        """What peft asks for under gradient checkpointing: frozen layers must still pass gradients on."""
        projection = self.base_model.feature_projection.projection
        self._require_grads_hook = projection.register_forward_hook(lambda _, __, output: output.requires_grad_())
        self._require_grads_hooks = [self._require_grads_hook]


class Backbone(_WaveformModel):
    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        mask_time_indices: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | int | Sequence[int] | None = None,
        return_dict: bool | None = None,
        **_: Any,
    ) -> Any:
        """Encode right-padded audio `[B, N]`. Input too short for a frame gives one frame of padding."""
        config = self.config
        if output_attentions is None:
            output_attentions = config.output_attentions
        if output_hidden_states is None:
            output_hidden_states = config.output_hidden_states
        if type(output_hidden_states) is int:
            output_hidden_states = [output_hidden_states]

        samples = sample_lengths(config, input_values, attention_mask)
        if (missing := min_samples(config) - input_values.shape[1]) > 0:
            input_values = F.pad(input_values, (0, missing))
        frames = None if samples is None else encoder_lengths(config, samples)

        convolved = self.feature_extractor(input_values, samples if self.exact_padding else None)
        hidden, extract_features = self._project(convolved.transpose(1, 2))
        hidden = spec_augment(self, hidden, frames, mask_time_indices)
        frame_mask = None if frames is None else lengths_to_mask(frames, hidden.shape[1])
        encoded = self.encoder(hidden, frame_mask, output_attentions, bool(output_hidden_states))

        hidden, states = encoded.last_hidden_state, encoded.hidden_states
        if getattr(self, "adapter", None) is not None:
            hidden = self.adapter(hidden, frames if self.exact_padding else None)
        if states and isinstance(output_hidden_states, (list, tuple)):  # torch 2.6 cannot trace a union.
            chosen = [range(len(states))[index] for index in output_hidden_states]
            states = tuple(state if index in chosen else None for index, state in enumerate(states))
        output = self._output(
            extract_features, last_hidden_state=hidden, hidden_states=states, attentions=encoded.attentions
        )
        return self._as_requested(output, return_dict)

    def _project(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """The transformer's input, and the normalised features behind it."""
        return self.feature_projection(features)

    def _output(self, extract_features: Tensor | None, **fields: Any) -> Any:
        return Wav2Vec2BaseModelOutput(extract_features=extract_features, **fields)


class Head(_WaveformModel, StaticHead):
    input_names: tuple[str, ...] = (
        "input_values",
        "attention_mask",
        "labels",
        "mask_time_indices",
        "output_attentions",
        "output_hidden_states",
    )

    def count_frames(self, samples: Sequence[int]) -> list[int]:
        """Real frames of output for clips of these lengths, computed on the host."""
        return output_lengths(self.config, torch.tensor(samples, dtype=torch.int64, device="cpu")).tolist()

    def samples_per_frame(self) -> int:
        return math.prod([*self.config.conv_stride, *adapter_strides(self.config)])

    def has_idle_parameters(self) -> bool:
        masks_time = getattr(self.config, "apply_spec_augment", True) and self.config.mask_time_prob > 0
        # A weighted sum may end before the stable encoder's final norm.
        weighted = hasattr(self, "layer_weights") and self.base_model.encoder.norm_comes_last
        return weighted or (hasattr(self.base_model, "masked_spec_embed") and not masks_time)

    def _frame_lengths(self, input_values: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        samples = sample_lengths(self.config, input_values, attention_mask)
        return None if samples is None else output_lengths(self.config, samples)

    def _frames_in(self, inputs: Mapping[str, Any]) -> Tensor:
        """Real frames per row of a batch that is on the host."""
        values = inputs["input_values"]
        frames = self._frame_lengths(values, inputs.get("attention_mask"))
        return torch.tensor(self.count_frames([values.shape[1]]) * len(values)) if frames is None else frames.cpu()
