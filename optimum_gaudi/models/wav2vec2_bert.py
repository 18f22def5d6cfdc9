"""w2v-BERT 2.0: pairs of filter bank frames, conformer blocks with a causal convolution, and wav2vec2's heads."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.models.wav2vec2_bert import modeling_wav2vec2_bert as stock

from ..errors import UsageError
from ..ops.lengths import key_mask, padded_conv_lengths, zero_padding
from .conformer import block
from .conformer.filter_banks import FilterBankFrontend, FilterBankHead, real_part
from .port import Ported, passing_on
from .wav2vec2 import backbone, classification, ctc, xvector
from .wav2vec2.family import family_port

_WINDOW_OVERHANG = 400 - 160


class _Frontend(FilterBankFrontend):
    processor_name = "Wav2Vec2BertProcessor"
    samples_per_position = 320

    def __init__(self, config: Any = None, extractor: Any = None) -> None:
        if getattr(extractor, "stride", 2) != 2:
            raise UsageError(f"This feature extractor stacks {extractor.stride} frames. Choose one that stacks 2.")
        super().__init__(config, extractor)

    @property
    def width(self) -> int:
        return self.config.feature_projection_input_dim

    @property
    def samples_per_frame(self) -> int:
        return self.samples_per_position * self.config.adapter_stride**self._adapter_layers

    @property
    def _adapter_layers(self) -> int:
        return self.config.num_adapter_layers if self.config.add_adapter else 0

    def positions(self, samples: Any) -> Any:
        """A last frame without a partner is left out."""
        return (samples > _WINDOW_OVERHANG) * ((samples - _WINDOW_OVERHANG) // self.samples_per_position)

    def frames(self, positions: Tensor) -> Tensor:
        kernel, stride = self.config.adapter_kernel_size, self.config.adapter_stride
        for _ in range(self._adapter_layers):
            positions = padded_conv_lengths(positions, kernel, stride, stride // 2)
        return positions


class _Convolution(block.Convolution):
    stock_masks = True

    def _mix(self, hidden: Tensor, lengths: Tensor | None) -> Tensor:
        past = self.depthwise_conv.kernel_size[0] - 1
        return self.depthwise_layer_norm(block.over_time(self.depthwise_conv, F.pad(hidden, (0, 0, past, 0))))


class _AdapterLayer(Ported):
    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Fewer frames, and the real ones per row."""
        real = lengths if self.exact_padding else None
        shortcut, hidden = (
            block.gated(block.over_time(convolution, zero_padding(norm(hidden_states), real)))
            for norm, convolution in (
                (self.residual_layer_norm, self.residual_conv),
                (self.self_attn_layer_norm, self.self_attn_conv),
            )
        )
        if lengths is not None:
            lengths = padded_conv_lengths(lengths, self.kernel_size, self.stride, self.stride // 2)
        hidden = shortcut + self.self_attn_dropout(self.self_attn(hidden, key_mask(lengths, hidden.shape[1]))[0])
        return hidden + self.ffn(self.ffn_layer_norm(hidden)), lengths


class _Adapter(Ported):
    def forward(self, hidden_states: Tensor, lengths: Tensor | None = None) -> Tensor:
        """No layer is ever dropped here: in stock that changes the number of frames."""
        hidden = hidden_states if self.proj is None else self.proj_layer_norm(self.proj(hidden_states))
        for layer in self.layers:
            hidden, lengths = layer(hidden, lengths)
        return hidden


class _Backbone(backbone.Backbone):
    def adopt_children(self) -> None:
        for layer in () if self.adapter is None else self.adapter.layers:
            layer.self_attn.config = self.config

    @passing_on("return_dict")
    def forward(  # type: ignore[override]
        self,
        input_features: Tensor,
        attention_mask: Tensor | None = None,
        mask_time_indices: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        return super().forward(input_features, attention_mask, mask_time_indices, *args, **kwargs)

    def _features(self, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        features, frames = real_part(values, mask, self.config.feature_projection_input_dim, self.exact_padding)
        return features.to(self.feature_projection.layer_norm.weight.dtype), frames

    def _adapt(self, hidden: Tensor, frames: Tensor | None) -> Tensor:
        if self.intermediate_ffn is not None:
            hidden = hidden + 0.5 * self.intermediate_ffn(hidden)
        return hidden if self.adapter is None else self.adapter(hidden, frames)


class _Head(FilterBankHead):
    input_names: tuple[str, ...] = ("input_features", *backbone.Head.input_names[1:])

    @passing_on("return_dict")
    def forward(
        self, input_features: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
    ) -> Any:
        return super().forward(input_features, attention_mask, labels, **kwargs)  # type: ignore[misc]

    @classmethod
    def configure(cls, config: Any, settings: Mapping[str, Any]) -> None:
        super().configure(config, settings)
        if settings.get("mask_time_prob") or settings.get("mask_feature_prob"):
            config.apply_spec_augment = True  # The published checkpoint has it off.

    def freeze_feature_encoder(self) -> None:
        """A filter bank has no weights."""


_HEADS = (
    ctc.ForCTC,
    classification.ForSequenceClassification,
    classification.ForAudioFrameClassification,
    xvector.ForXVector,
)
_PARTS = block.PARTS | {head.__name__: type(head.__name__, (_Head, head), {}) for head in _HEADS}
_PARTS |= {"Model": _Backbone, "ConvolutionModule": _Convolution, "Adapter": _Adapter, "AdapterLayer": _AdapterLayer}
PORT = family_port(stock, "Wav2Vec2Bert", __name__, _Frontend, **_PARTS)
