"""The model and its head."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput, Seq2SeqModelOutput

from ...backends.torch_ctc import check_label_ids
from ...compat import CACHE_FIELD
from ...errors import UsageError
from ...ops.classes import cross_entropy
from ...ops.lengths import mask_to_lengths
from ..masking import sample_mask
from ..port import PortedModel, StaticHead, passing_on
from .generation import StaticGeneration

_HEAD_MASKS = ("head_mask", "decoder_head_mask", "cross_attn_head_mask")


class Model(PortedModel):
    @passing_on(*_HEAD_MASKS, "cache", "past_key_values", "use_cache", "cache_position")
    def forward(
        self,
        input_features: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        encoder_outputs: Any = None,
        decoder_inputs_embeds: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        if encoder_outputs is None:
            if input_features is None:
                raise UsageError("Whisper needs audio. Pass input_features or encoder_outputs.")
            encoder_outputs = self.encoder(
                self._spec_augment(input_features, attention_mask), return_dict=True, **options
            )
        elif not isinstance(encoder_outputs, BaseModelOutput):
            encoder_outputs = BaseModelOutput(*encoder_outputs)
        options |= {"inputs_embeds": decoder_inputs_embeds, "position_ids": decoder_position_ids}
        options.pop("input_ids", None)  # peft passes it to every model.
        decoded = self.decoder(
            decoder_input_ids, decoder_attention_mask, encoder_outputs[0], return_dict=True, **options
        )
        output = Seq2SeqModelOutput(
            last_hidden_state=decoded.last_hidden_state,
            decoder_hidden_states=decoded.hidden_states,
            decoder_attentions=decoded.attentions,
            cross_attentions=decoded.cross_attentions,
            encoder_last_hidden_state=encoder_outputs.last_hidden_state,
            encoder_hidden_states=encoder_outputs.hidden_states,
            encoder_attentions=encoder_outputs.attentions,
            **{CACHE_FIELD: getattr(decoded, CACHE_FIELD)},
        )
        return self._as_requested(output, return_dict)

    def _spec_augment(self, features: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Zero spans of frames and of mel bins in `[B, bins, T]`. Unlike stock, the caller's tensor stays as it is."""
        config, (_, bins, frames) = self.config, features.shape
        if self.training and config.apply_spec_augment and config.mask_time_prob > 0:
            real = None if attention_mask is None else mask_to_lengths(attention_mask).clamp(max=frames)
            features = torch.where(sample_mask(config, "time", features, frames, real, False)[:, None], 0.0, features)
        if self.training and config.apply_spec_augment and config.mask_feature_prob > 0:
            mask = sample_mask(config, "feature", features, bins, None, False)
            features = torch.where(mask[:, :, None], 0.0, features)
        return features


class ForConditionalGeneration(StaticGeneration, StaticHead):
    task = "seq2seq"
    heavy_layers = (("proj_out", None),)
    output_class = Seq2SeqLMOutput
    labels_per = "token"
    fixed_inputs = MappingProxyType({"use_cache": False})
    input_names = (
        "input_features",
        "attention_mask",
        "decoder_input_ids",
        "decoder_attention_mask",
        "decoder_inputs_embeds",
        "decoder_position_ids",
        "labels",
        "output_attentions",
        "output_hidden_states",
    )

    @passing_on(*_HEAD_MASKS)
    def forward(
        self,
        input_features: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        *,
        encoder_outputs: Any = None,
        cache: Any = None,
        past_key_values: Any = None,
        decoder_inputs_embeds: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache_position: Tensor | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """With `labels`, padded with -100, the loss is the mean over tokens, and no cache is made unless asked for."""
        if labels is not None:
            self._check_length(labels)
            use_cache = bool(use_cache)
            if decoder_input_ids is None and decoder_inputs_embeds is None:
                # An id that escaped the host's check must not reach the embedding. It makes the loss NaN.
                known = (labels >= 0) & (labels < self.config.vocab_size)
                earlier = torch.where(known, labels, self.config.pad_token_id)[:, :-1]
                decoder_input_ids = F.pad(earlier, (1, 0), value=self.config.decoder_start_token_id)
        outputs = self.model(
            input_features,
            attention_mask,
            decoder_input_ids,
            decoder_attention_mask,
            encoder_outputs=encoder_outputs,
            cache=past_key_values if cache is None else cache,
            decoder_inputs_embeds=decoder_inputs_embeds,
            decoder_position_ids=decoder_position_ids,
            use_cache=use_cache,
            cache_position=cache_position,
            return_dict=True,
            **options,
        )
        logits = self.proj_out(outputs.last_hidden_state)
        rest = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        loss = None if labels is None else cross_entropy(logits, labels.to(logits.device))
        return self._as_requested(Seq2SeqLMOutput(loss=loss, logits=logits, **rest), return_dict)

    def layers_with_few_rows(self) -> list[torch.nn.Module]:
        return [*self.model.decoder.modules(), self.proj_out]

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        return int((inputs["labels"] != -100).sum()) if "labels" in inputs else None

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        if isinstance(labels := inputs.get("labels"), Tensor):
            self._check_length(labels)
            check_label_ids(labels, self.config.vocab_size)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Moving to a Gaudi card makes a new parameter for each module, which would untie the head."""
        embedding = self.model.decoder.embed_tokens
        tied = getattr(self.proj_out, "weight", None) is embedding.weight
        super()._apply(*args, **kwargs)  # type: ignore[misc]
        if tied and self.proj_out.weight is not embedding.weight:
            getattr(self.proj_out, "base_layer", self.proj_out).weight = embedding.weight
        return self

    def _check_length(self, labels: Tensor) -> None:
        if labels.shape[1] > (limit := self.config.max_target_positions):
            raise UsageError(
                f"The labels have {labels.shape[1]} tokens, and Whisper takes {limit}. Leave such clips out."
            )
