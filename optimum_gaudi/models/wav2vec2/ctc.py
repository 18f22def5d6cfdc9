"""The CTC head."""

from typing import Any

from torch import Tensor

from ..ctc import CTCHead
from ..port import passing_on
from .backbone import Head


class ForCTC(Head, CTCHead):
    @passing_on()
    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        encoded = self.base_model(input_values, attention_mask, return_dict=True, **kwargs)
        logits = self.lm_head(self.dropout(encoded.last_hidden_state))
        frames = self.frame_lengths(input_values, attention_mask)
        output = self.ctc_output(
            logits, frames, labels, hidden_states=encoded.hidden_states, attentions=encoded.attentions
        )
        return self._as_requested(output, return_dict)

    @classmethod
    def count_flops(cls, config: Any, samples: int) -> tuple[int, int]:
        if hasattr(config, "conv_depthwise_kernel_size"):  # A conformer.
            return super().count_flops(config, samples)
        frames, channels, convolutions = samples, 1, 0
        for width, kernel, stride in zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True):
            frames = max((frames - kernel) // stride + 1, 0)
            convolutions, channels = convolutions + frames * channels * kernel * width, width
        size, taps = config.hidden_size, config.num_conv_pos_embeddings * getattr(config, "conv_pos_kernel_size", 1)
        layer = 4 * size * size + 2 * size * config.intermediate_size + 2 * frames * size
        per_frame = size * (channels + taps * size // config.num_conv_pos_embedding_groups + config.vocab_size)
        return 2 * convolutions, 2 * frames * (per_frame + config.num_hidden_layers * layer)
