"""What every CTC head shares, whatever its encoder and its input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from ..backends import Backend, backend_of
from ..backends.torch_ctc import check_label_ids
from ..errors import UsageError
from ..ops.ctc import ctc_loss_with
from ..ops.lengths import lengths_to_mask
from .port import FrameHead

# The logit of every other class where a frame is padding and the blank has 0.
_IMPOSSIBLE = -100.0


class CTCHead(FrameHead):
    task = "ctc"
    head_layers = ("lm_head",)
    output_class = CausalLMOutput
    labels_per = "token"

    @classmethod
    def check_attention_adapters(cls, config: Any) -> None:
        """Raise unless a model of `config` can have MMS's."""
        if not (config.model_type == "wav2vec2" and config.do_stable_layer_norm):
            raise UsageError("Attention adapters need a stable-layer-norm wav2vec2, such as MMS or XLS-R. Choose one.")

    @classmethod
    def configure(cls, config: Any, settings: Mapping[str, Any]) -> None:
        if settings.get("add_adapter") and not hasattr(config, "add_adapter"):
            raise UsageError(f"A {config.model_type} model has no convolutional adapter. Drop --add_adapter.")
        super().configure(config, settings)

    def ctc_output(self, logits: Tensor, frames: Tensor | None, labels: Tensor | None, **rest: Any) -> CausalLMOutput:
        """Logits `[B, T, V]` and, with `labels` `[B, S]` padded with -100, the CTC loss.

        Frames of padding predict the blank, so any decoder reads only the real ones.
        """
        if frames is not None and self.exact_padding and self.config.pad_token_id is not None:
            is_blank = torch.arange(logits.shape[-1], device=logits.device) == self.config.pad_token_id
            silence = torch.where(is_blank, logits.new_zeros(()), _IMPOSSIBLE)
            logits = torch.where(lengths_to_mask(frames, logits.shape[1])[:, :, None], logits, silence)
        return CausalLMOutput(
            loss=None if labels is None else self._loss(logits, labels, frames), logits=logits, **rest
        )

    def loss_is_static(self) -> bool:
        return backend_of(next(self.parameters())).kernels.can_capture_ctc(self.kernel_options)

    def loss_from_logits(self, logits: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        frames = self.frame_lengths(inputs[self.frontend.input_name], inputs.get("attention_mask"))
        return self._loss(logits, inputs["labels"], frames)

    def describe_kernels(self, backend: Backend, with_loss: bool) -> str:
        line = super().describe_kernels(backend, with_loss)
        return f"{line}; CTC loss: {backend.kernels.describe_ctc(self.kernel_options)}" if with_loss else line

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int | None:
        return int((self.frames_in(inputs) > 0).sum()) if self.config.ctc_loss_reduction == "mean" else None

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        if isinstance(labels := inputs.get("labels"), Tensor):
            check_label_ids(labels, self.config.vocab_size)

    def _loss(self, logits: Tensor, labels: Tensor, frames: Tensor | None) -> Tensor:
        config = self.config
        blank, reduction, zero_infinity = config.pad_token_id, config.ctc_loss_reduction, config.ctc_zero_infinity
        return ctc_loss_with(self.kernel_options, logits, labels, frames, blank, reduction, zero_infinity)
