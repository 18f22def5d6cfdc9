"""Parakeet CTC: filter banks, subsampled by 2-D convolutions, then conformer blocks with relative positions."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.parakeet import modeling_parakeet as stock

from ..backends import backend_of
from ..backends.layers import is_hooked
from ..errors import UsageError
from ..ops.lengths import lengths_to_mask, padded_conv_lengths
from .conformer import attention, block
from .conformer.filter_banks import FilterBankFrontend, FilterBankHead, real_part
from .ctc import CTCHead
from .masking import sample_mask
from .one_channel import guard_one_channel_convolutions
from .port import Ported, alias, build_port, passing_on
from .wav2vec2.backbone import AudioModel

# In older releases the encoder's output has no mask.
_MaskedOutput = getattr(stock, "ParakeetEncoderModelOutput", None)
_POSITIONS_PER_PASS = 64


class ParakeetFrontend(FilterBankFrontend):
    processor_name = "ParakeetProcessor"
    samples_per_position = 160

    def __init__(self, config: Any = None, extractor: Any = None) -> None:
        if getattr(extractor, "hop_length", 160) != 160:
            raise UsageError(f"This feature extractor hops by {extractor.hop_length} samples. Choose one with 160.")
        super().__init__(getattr(config, "encoder_config", config), extractor)

    def processor(self, tokenizer: Any) -> Any:
        try:
            return super().processor(tokenizer)
        except TypeError as error:
            raise UsageError(
                "In this transformers, Parakeet takes only its own kind of tokenizer. "
                "Keep its vocabulary, or upgrade transformers."
            ) from error

    @property
    def width(self) -> int:
        return self.config.num_mel_bins

    @property
    def samples_per_frame(self) -> int:
        return self.samples_per_position * self.config.subsampling_conv_stride**self._halvings

    @property
    def _halvings(self) -> int:
        return int(math.log2(self.config.subsampling_factor))

    def frames(self, positions: Tensor) -> Tensor:
        kernel, stride = self.config.subsampling_conv_kernel_size, self.config.subsampling_conv_stride
        for _ in range(self._halvings):
            positions = padded_conv_lengths(positions, kernel, stride, (kernel - 1) // 2)
        return positions


def _unchanged(_: Any, hidden: Tensor) -> Tensor:
    return hidden


class _Subsampling(Ported):
    light_layers = ("linear",)

    def adopt_children(self) -> None:
        guard_one_channel_convolutions(self)  # type: ignore[arg-type]

    def forward(self, input_features: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """`[B, T, C]`, and the real frames per row."""
        features = input_features[:, None].to(self.linear.weight.dtype)
        strided = [layer for layer in self.layers if _is_strided(layer)]
        if (piece := self._positions_per_pass(features)) and self.stride == 2 and self.kernel_size == 3:
            features = features[:, 0, :, :, None].permute(0, 3, 1, 2)  # Every layer then keeps its channels last.
            rows = zip(features.split(1), [None] * len(features) if lengths is None else lengths.split(1), strict=True)
            hidden = torch.cat([self._in_pieces(row, length, 2 ** len(strided), piece) for row, length in rows])
        else:
            hidden = self._convolved(features, lengths)
        for _ in strided if lengths is not None else ():
            lengths = padded_conv_lengths(lengths, self.kernel_size, self.stride, self.padding)  # type: ignore[arg-type]
        return self.linear(hidden), lengths

    def _convolved(self, hidden: Tensor, lengths: Tensor | None) -> Tensor:
        """Each strided convolution finds zeros past a clip's end."""
        for index, layer in enumerate(self.layers):
            if lengths is not None and _is_strided(layer):
                if index:
                    hidden = torch.where(lengths_to_mask(lengths, hidden.shape[2])[:, None, :, None], hidden, 0.0)
                lengths = padded_conv_lengths(lengths, self.kernel_size, self.stride, self.padding)
            hidden = layer(hidden)
        return hidden.transpose(1, 2).flatten(2)

    def _positions_per_pass(self, features: Tensor) -> int | None:
        """The first convolution makes 3 MB of each second."""
        if any(map(is_hooked, self.layers.modules())):
            return None
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in (features, *self.layers.parameters()))
        frames = None if learns else backend_of(features).kernels.frames_per_pass(features.dtype)
        return frames and min(frames, _POSITIONS_PER_PASS)

    def _in_pieces(self, row: Tensor, length: Tensor | None, factor: int, piece: int) -> Tensor:
        """The same result. A frame reaches back into the one before it, and no further."""
        parts, piece = [], max(piece // factor, 1) * factor
        for start in range(0, row.shape[2], piece):
            first = max(start - factor, 0)
            left = None if length is None else (length - first).clamp(min=0)
            parts.append(self._convolved(row[:, :, first : start + piece], left)[:, (start - first) // factor :])
        return torch.cat(parts, 1)


def _is_strided(layer: nn.Module) -> bool:
    return getattr(layer, "stride", (1, 1)) != (1, 1)


class _FeedForward(Ported):
    heavy_layers = (("linear1", "activation"), ("linear2", None))


class _Attention(attention.Attention):
    projections = ("q_proj", "k_proj", "v_proj", "o_proj", "relative_k_proj")
    linear_q, linear_k, linear_v, linear_out, linear_pos = map(alias, projections)
    pos_bias_u, pos_bias_v = alias("bias_u"), alias("bias_v")
    position_embeddings_type = "relative"

    def dropout_rate(self) -> float:
        return self.attention_dropout


class _Convolution(block.Convolution):
    stock_masks = True
    batch_norm, layer_norm, dropout = alias("norm"), _unchanged, _unchanged


class _Block(block.Block):
    ffn1_layer_norm, ffn1 = alias("norm_feed_forward1"), alias("feed_forward1")
    ffn2_layer_norm, ffn2 = alias("norm_feed_forward2"), alias("feed_forward2")
    self_attn_layer_norm, self_attn_dropout, final_layer_norm = alias("norm_self_att"), _unchanged, alias("norm_out")

    def conv_module(self, hidden: Tensor, lengths: Tensor | None) -> Tensor:
        return self.conv(self.norm_conv(hidden), lengths)


class _Encoder(AudioModel, block.Encoder):
    @passing_on()
    def forward(  # type: ignore[override]
        self,
        input_features: Tensor,
        attention_mask: Tensor | None = None,
        output_attention_mask: bool | None = True,
        *,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        features, lengths = real_part(input_features, attention_mask, self.config.num_mel_bins, self.exact_padding)
        hidden, frames = self.subsampling(self._spec_augment(features, lengths), lengths)
        mask = None if frames is None else lengths_to_mask(frames, hidden.shape[1])
        wanted = (self._wants(name, kwargs.get(name)) for name in ("output_attentions", "output_hidden_states"))
        output: Any = super().forward(hidden, mask, *wanted)
        shown = mask.int() if mask is not None and output_attention_mask else None
        output = _MaskedOutput(**output, attention_mask=shown) if _MaskedOutput else BaseModelOutput(**output)
        return self._as_requested(output, return_dict)

    def input_projection(self) -> nn.Module:
        return self.subsampling.linear

    def end_after(self, layer: int) -> None:
        del self.layers[layer:]

    def _wants(self, name: str, given: Any) -> bool:
        return bool(getattr(self.config, name) if given is None else given)

    def _begin(self, hidden: Tensor, lengths: Tensor | None) -> tuple[Tensor, Any]:
        positions = F.dropout(self.encode_positions(hidden), self.dropout_positions, self.training)
        return F.dropout(hidden * self.input_scale, self.dropout, self.training), (lengths, positions)

    def _spec_augment(self, features: Tensor, lengths: Tensor | None) -> Tensor:
        """Zeros in the filter bank, as Parakeet was trained. Only a config that a recipe wrote asks for them."""
        (_, positions, bins), config = features.shape, self.config
        if self.training and getattr(config, "mask_time_prob", 0):
            features = torch.where(
                sample_mask(config, "time", features, positions, lengths, True)[:, :, None], 0.0, features
            )
        if self.training and getattr(config, "mask_feature_prob", 0):
            features = torch.where(sample_mask(config, "feature", features, bins, None, True)[:, None], 0.0, features)
        return features


class CtcLayer(nn.Conv1d):
    """On `[B, T, C]`. Releases differ in the layout that theirs takes."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.squeeze(2), self.bias)


class ParakeetHead(AudioModel, FilterBankHead):
    base_model = alias("encoder")

    @classmethod
    def configure(cls, config: Any, settings: Mapping[str, Any]) -> None:
        for name in ("feat_proj_dropout", "final_dropout", "adapter_attn_dim", "add_adapter"):
            if settings.get(name):
                raise UsageError(f"Parakeet has no place for --{name}. Drop it.")
        config.update({name: value for name, value in settings.items() if name.startswith("ctc_")})
        own = {name: name for name in ("attention_dropout", "activation_dropout", "layerdrop")}
        own |= {"hidden_dropout": "dropout"} | {name: name for name in settings if name.startswith("mask_")}
        config.encoder_config.update({own[name]: value for name, value in settings.items() if name in own})

    def freeze_feature_encoder(self) -> None:
        self.encoder.subsampling.layers.requires_grad_(False)


class _ForCTC(ParakeetHead, CTCHead):
    head_layers = ("ctc_head",)
    input_names = ("input_features", "attention_mask", "labels", "output_attentions", "output_hidden_states")

    def adopt_children(self) -> None:
        for module in (each for each in self.ctc_head.modules() if isinstance(each, nn.Conv1d)):
            module.__class__ = CtcLayer

    @passing_on()
    def forward(
        self,
        input_features: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        encoded = self.encoder(input_features, attention_mask, return_dict=True, **kwargs)
        logits, frames = self.ctc_head(encoded.last_hidden_state), self.frame_lengths(input_features, attention_mask)
        output = self.ctc_output(
            logits, frames, labels, hidden_states=encoded.hidden_states, attentions=encoded.attentions
        )
        return self._as_requested(output, return_dict)


PORT = build_port(
    {
        stock.ParakeetForCTC: _ForCTC,
        stock.ParakeetEncoder: _Encoder,
        stock.ParakeetEncoderSubsamplingConv2D: _Subsampling,
        stock.ParakeetEncoderRelPositionalEncoding: attention.Sinusoids,
        stock.ParakeetEncoderBlock: _Block,
        stock.ParakeetEncoderFeedForward: _FeedForward,
        stock.ParakeetEncoderAttention: _Attention,
        stock.ParakeetEncoderConvolutionModule: _Convolution,
    },
    ParakeetFrontend,
    __name__,
)
