"""The CTC head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from ...backends import backend_of
from ...ops.ctc import check_label_ids, ctc_loss_with
from ...ops.lengths import lengths_to_mask
from .backbone import Head

# The logit of every other class where a frame is padding and the blank has 0.
_IMPOSSIBLE = -100.0


class ForCTC(Head):
    output_class = CausalLMOutput
    labels_per = "token"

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
        encoded = self.base_model(input_values, attention_mask, return_dict=True, **kwargs)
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

    def loss_is_static(self) -> bool:
        return backend_of(self.lm_head.weight).can_capture_ctc(self.kernel_options)

    def loss_from_logits(self, logits: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        frames = self._frame_lengths(inputs["input_values"], inputs.get("attention_mask"))
        return self._ctc_loss(logits, inputs["labels"], frames)

    def describe_loss(self, backend: Any) -> str | None:
        return f"CTC loss: {backend.describe_ctc(self.kernel_options)}"

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        return int((self._frames_in(inputs) > 0).sum()) if self.config.ctc_loss_reduction == "mean" else None

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        if isinstance(labels := inputs.get("labels"), Tensor):
            check_label_ids(labels, self.config.vocab_size)

    def _ctc_loss(self, logits: Tensor, labels: Tensor, frames: Tensor | None) -> Tensor:
        config = self.config
        blank, reduction, zero_infinity = config.pad_token_id, config.ctc_loss_reduction, config.ctc_zero_infinity
        return ctc_loss_with(self.kernel_options, logits, labels, frames, blank, reduction, zero_infinity)
