"""The model without a head, and what all its heads share."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import Wav2Vec2BaseModelOutput

from ...compat import keep_input_grad_hook
from ...ops.lengths import lengths_to_mask
from ..masking import sample_mask
from ..port import FrameHead, PortedModel
from .geometry import encoder_lengths, min_samples, sample_lengths


class AudioModel(PortedModel):
    def get_input_embeddings(self) -> None:
        """Audio has none. Stock raises, which stops FSDP2 and peft."""

    def get_output_embeddings(self) -> None:
        """So there is nothing to tie a head to."""

    def enable_input_require_grads(self) -> None:
        """What peft asks for under gradient checkpointing: frozen layers must still pass gradients on."""
        projection = self.base_model.input_projection()
        keep_input_grad_hook(self, projection.register_forward_hook(lambda _, __, output: output.requires_grad_()))


class Backbone(AudioModel):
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

        features, frames = self._features(input_values, attention_mask)
        hidden, extract_features = self._project(features)
        hidden = self._spec_augment(hidden, frames, mask_time_indices)
        frame_mask = None if frames is None else lengths_to_mask(frames, hidden.shape[1])
        encoded = self.encoder(hidden, frame_mask, output_attentions, bool(output_hidden_states))

        hidden, states = self._adapt(encoded.last_hidden_state, frames), encoded.hidden_states
        if states and isinstance(output_hidden_states, (list, tuple)):  # torch 2.6 cannot trace a union.
            chosen = [range(len(states))[index] for index in output_hidden_states]
            states = tuple(state if index in chosen else None for index, state in enumerate(states))
        output = self._output(
            extract_features, last_hidden_state=hidden, hidden_states=states, attentions=encoded.attentions
        )
        return self._as_requested(output, return_dict)

    def input_projection(self) -> nn.Module:
        return self.feature_projection.projection

    def end_after(self, layer: int) -> None:
        """Drop what `hidden_states[layer]` does not need. One more layer stays, as the last state may be normed."""
        del self.encoder.layers[layer + 1 :]
        self.adapter: Any = None

    def _spec_augment(self, hidden: Tensor, lengths: Tensor | None, time_mask: Tensor | None) -> Tensor:
        """Mask spans in `[B, T, C]`. A given `time_mask` replaces the sampled one, and also applies in evaluation."""
        config, (_, frames, channels) = self.config, hidden.shape
        if not getattr(config, "apply_spec_augment", True):
            return hidden
        if time_mask is None and self.training and config.mask_time_prob > 0:
            time_mask = sample_mask(config, "time", hidden, frames, lengths, self.exact_padding)
        if time_mask is not None:
            if not hasattr(self, "masked_spec_embed"):
                raise ValueError("This model was built without a mask embedding. Load it with mask_time_prob > 0.")
            time_mask = torch.as_tensor(time_mask, device=hidden.device).bool()
            hidden = torch.where(time_mask[:, :, None], self.masked_spec_embed.to(hidden.dtype), hidden)
        if self.training and config.mask_feature_prob > 0:
            hidden = torch.where(sample_mask(config, "feature", hidden, channels, None, True)[:, None], 0.0, hidden)
        return hidden

    def _features(self, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """`[B, T, C]`, and the real frames per row."""
        samples = sample_lengths(self.config, values, mask)
        if (missing := min_samples(self.config) - values.shape[1]) > 0:
            values = F.pad(values, (0, missing))
        convolved = self.feature_extractor(values, samples if self.exact_padding else None)
        return convolved.transpose(1, 2), None if samples is None else encoder_lengths(self.config, samples)

    def _adapt(self, hidden: Tensor, frames: Tensor | None) -> Tensor:
        """What follows the encoder."""
        if getattr(self, "adapter", None) is None:
            return hidden
        return self.adapter(hidden, frames if self.exact_padding else None)

    def _project(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """The transformer's input, and the normalised features behind it."""
        return self.feature_projection(features)

    def _output(self, extract_features: Tensor | None, **fields: Any) -> Any:
        return Wav2Vec2BaseModelOutput(extract_features=extract_features, **fields)


class Head(AudioModel, FrameHead):
    input_names: tuple[str, ...] = (
        "input_values",
        "attention_mask",
        "labels",
        "mask_time_indices",
        "output_attentions",
        "output_hidden_states",
    )

    def has_idle_parameters(self) -> bool:
        masks_time = getattr(self.config, "apply_spec_augment", True) and self.config.mask_time_prob > 0
        # A weighted sum may end before the stable encoder's final norm.
        weighted = hasattr(self, "layer_weights") and self.base_model.encoder.norm_comes_last
        unmasked = hasattr(self.base_model, "masked_spec_embed") and not masks_time
        return weighted or unmasked or self.base_model.encoder.has_idle_parameters

    def frame_lengths(self, values: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        samples = sample_lengths(self.config, values, attention_mask)
        return None if samples is None else self.frontend.frames(samples)
