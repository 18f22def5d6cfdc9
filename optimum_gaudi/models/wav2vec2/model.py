"""The base model, the CTC head, and the table of replacements."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput, Wav2Vec2BaseModelOutput
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from ...backends import backend_of
from ...ops.ctc import check_label_ids, ctc_loss_with
from ...ops.lengths import lengths_to_mask
from ..port import Port, Ported, StaticHead
from . import encoder, features, layers
from .geometry import encoder_lengths, min_samples, output_lengths, sample_lengths
from .masking import spec_augment

# The logit of every other class where a frame is padding and the blank has 0.
_IMPOSSIBLE = -100.0


class _Model(Ported):
    config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Reached by `type(model)(config)`, whose children would otherwise be stock.
        super().__init__(*args, **kwargs)
        PORT.swap(self)  # type: ignore[arg-type]

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        return True  # Stock decides by searching the source of the class's module.

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # Custom code has its checkpoint keys converted and its weights initialised differently.

    def set_use_kernels(self, *args: Any, **kwargs: Any) -> None:
        """Kernels come from the backend. Loading would switch on the Hub's, which refuse a Gaudi card."""

    def get_input_embeddings(self) -> None:
        """Audio has none. Stock raises, which stops FSDP2 and peft."""

    def enable_input_require_grads(self) -> None:
        """What peft asks for under gradient checkpointing: frozen layers must still pass gradients on."""
        projection = self.base_model.feature_projection.projection  # type: ignore[attr-defined]
        self._require_grads_hook = projection.register_forward_hook(lambda _, __, output: output.requires_grad_())
        self._require_grads_hooks = [self._require_grads_hook]

    def _as_requested(self, output: Any, return_dict: bool | None) -> Any:
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class Wav2Vec2Model(_Model, stock.Wav2Vec2Model):
    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        mask_time_indices: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | int | Sequence[int] | None = None,
        return_dict: bool | None = None,
        **_: Any,
    ) -> Wav2Vec2BaseModelOutput | tuple[Any, ...]:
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
        hidden, extract_features = self.feature_projection(convolved.transpose(1, 2))
        hidden = spec_augment(self, hidden, frames, mask_time_indices)
        frame_mask = None if frames is None else lengths_to_mask(frames, hidden.shape[1])
        encoded = self.encoder(hidden, frame_mask, output_attentions, bool(output_hidden_states))

        hidden, states = encoded.last_hidden_state, encoded.hidden_states
        if self.adapter is not None:
            hidden = self.adapter(hidden, frames if self.exact_padding else None)
        if states and isinstance(output_hidden_states, list | tuple):
            chosen = [range(len(states))[index] for index in output_hidden_states]
            states = tuple(state if index in chosen else None for index, state in enumerate(states))
        output = Wav2Vec2BaseModelOutput(
            last_hidden_state=hidden,
            extract_features=extract_features,
            hidden_states=states,
            attentions=encoded.attentions,
        )
        return self._as_requested(output, return_dict)


class Wav2Vec2ForCTC(_Model, StaticHead, stock.Wav2Vec2ForCTC):
    # `**kwargs` alone would make Trainer assume that the loss is already scaled for accumulation.
    accepts_loss_kwargs = False
    output_class = CausalLMOutput
    input_names = (
        "input_values",
        "attention_mask",
        "labels",
        "mask_time_indices",
        "output_attentions",
        "output_hidden_states",
    )

    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutput | tuple[Any, ...]:
        """Logits `[B, T, V]` and, with `labels` `[B, S]` padded with -100, the CTC loss.

        Frames of padding predict the blank, so any decoder reads only the real ones.
        """
        encoded = self.wav2vec2(input_values, attention_mask, return_dict=True, **kwargs)
        logits = self.lm_head(self.dropout(encoded.last_hidden_state))
        frames = self._frame_lengths(input_values, attention_mask)
        if frames is not None and self.exact_padding and self.config.pad_token_id is not None:
            is_blank = torch.arange(logits.shape[-1], device=logits.device) == self.config.pad_token_id
            silence = torch.where(is_blank, logits.new_zeros(()), _IMPOSSIBLE)
            logits = torch.where(lengths_to_mask(frames, logits.shape[1])[:, :, None], logits, silence)

        output = CausalLMOutput(
            loss=None if labels is None else self._ctc_loss(logits, labels, frames),
            logits=logits,
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )
        return self._as_requested(output, return_dict)

    def count_frames(self, samples: Sequence[int]) -> list[int]:
        """Real frames of logits for clips of these lengths, computed on the host."""
        return output_lengths(self.config, torch.tensor(samples, dtype=torch.int64, device="cpu")).tolist()

    def samples_per_frame(self) -> int:
        config = self.config
        return math.prod(config.conv_stride) * (
            config.adapter_stride**config.num_adapter_layers if config.add_adapter else 1
        )

    def loss_is_static(self) -> bool:
        return backend_of(self.lm_head.weight).can_capture_ctc(self.kernel_options)

    def loss_from_logits(self, logits: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        frames = self._frame_lengths(inputs["input_values"], inputs.get("attention_mask"))
        return self._ctc_loss(logits, inputs["labels"], frames)

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        if self.config.ctc_loss_reduction != "mean":
            return None
        frames = self._frame_lengths(inputs["input_values"], inputs.get("attention_mask"))
        return len(inputs["input_values"]) if frames is None else int((frames > 0).sum())

    def has_idle_parameters(self) -> bool:
        masks_time = self.config.apply_spec_augment and self.config.mask_time_prob > 0
        return hasattr(self.base_model, "masked_spec_embed") and not masks_time

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        if isinstance(labels := inputs.get("labels"), Tensor):
            check_label_ids(labels, self.config.vocab_size)

    def _frame_lengths(self, input_values: Tensor, attention_mask: Tensor | None) -> Tensor | None:
        samples = sample_lengths(self.config, input_values, attention_mask)
        return None if samples is None else output_lengths(self.config, samples)

    def _ctc_loss(self, logits: Tensor, labels: Tensor, frames: Tensor | None) -> Tensor:
        config = self.config
        blank, reduction, zero_infinity = config.pad_token_id, config.ctc_loss_reduction, config.ctc_zero_infinity
        return ctc_loss_with(self.kernel_options, logits, labels, frames, blank, reduction, zero_infinity)


PORT = Port(
    models=(stock.Wav2Vec2Model, stock.Wav2Vec2ForCTC),
    replacements={
        getattr(stock, replacement.__name__): replacement
        for replacement in (
            Wav2Vec2Model,
            Wav2Vec2ForCTC,
            features.Wav2Vec2FeatureEncoder,
            features.Wav2Vec2GroupNormConvLayer,
            encoder.Wav2Vec2Encoder,
            encoder.Wav2Vec2EncoderStableLayerNorm,
            encoder.Wav2Vec2Adapter,
            encoder.Wav2Vec2AdapterLayer,
            layers.Wav2Vec2EncoderLayer,
            layers.Wav2Vec2EncoderLayerStableLayerNorm,
            layers.Wav2Vec2Attention,
        )
    },
)
