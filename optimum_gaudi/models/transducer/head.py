"""A transducer's forward pass, which gives its loss without ever holding all its logits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.torch_ctc import check_label_ids
from ...errors import UsageError
from ...ops.ctc import pack_labels
from ...ops.lengths import full_lengths
from ...ops.transducer import transducer_loss
from ..port import FrameHead, passing_on
from .search import Search


class TransducerHead(FrameHead):
    task = "transducer"
    labels_per = "token"
    input_names = ("input_features", "attention_mask", "labels", "output_attentions", "output_hidden_states")
    search = Search

    @property
    def durations(self) -> Sequence[int]:
        """The frames that a step may last. RNN-T predicts none."""
        return tuple(getattr(self.config, "durations", ()))

    @property
    def reduction(self) -> str:
        """As in stock."""
        return "mean" if self.durations else "mean_volume"

    @passing_on()
    def forward(
        self,
        input_features: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_cache: Any = None,
        use_decoder_cache: bool | None = None,
        encoder_outputs: Any = None,
        labels: Tensor | None = None,
        *,
        cells: Tensor | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """With `labels`, the loss and no logits. With only `decoder_input_ids`, stock's logits. Else only the frames.

        Given `cells` `[N, 2]`, each a frame and a number of tokens, the logits are those of the tokens there.
        """
        loss_options = {"reduction": kwargs.pop("reduction", self.reduction), "sigma": kwargs.pop("sigma", 0.0)}
        encoded = encoder_outputs or self.get_audio_features(input_features, attention_mask, return_dict=True, **kwargs)
        if labels is None and cells is None and decoder_input_ids is not None:
            given = {"decoder_cache": decoder_cache, "use_decoder_cache": use_decoder_cache, "encoder_outputs": encoded}
            output = super().forward(decoder_input_ids=decoder_input_ids, return_dict=True, **given)  # type: ignore[misc]
            return self._as_requested(output, return_dict)
        found = {name: encoded.get(name) for name in ("last_hidden_state", "hidden_states", "attentions")}
        frames = encoded.pooler_output
        if labels is not None:
            found["loss"] = self._loss(frames, encoded.attention_mask, labels, decoder_input_ids, loss_options)
        elif cells is not None:
            pairs = frames.index_select(1, cells[:, 0]), self.decoder(decoder_input_ids).index_select(1, cells[:, 1])
            found["logits"] = self.join(*pairs)[..., : self.config.vocab_size]
        return self._as_requested(self.output_class(pooler_output=frames, **found), return_dict)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Stock's loop, on the exact encoder. It is not static; a `Transcriber` is."""
        with self.own_forward():
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def join(self, frames: Tensor, predictions: Tensor) -> Tensor:
        """The logits of the tokens, and then those of the durations."""
        dtype = self.decoder.embedding.weight.dtype
        return self.joint(decoder_hidden_states=predictions.to(dtype), encoder_hidden_states=frames.to(dtype))

    def count_loss_terms(self, inputs: Mapping[str, Any]) -> int:
        is_real = self.frames_in(inputs) > 0
        if self.reduction == "mean":
            return int(is_real.sum())
        return int(self._packed(inputs["labels"].cpu())[1].clamp(min=1)[is_real].sum())

    def check_batch(self, inputs: Mapping[str, Any]) -> None:
        if not isinstance(labels := inputs.get("labels"), Tensor):
            return
        check_label_ids(labels, self.config.vocab_size)
        if (given := inputs.get("decoder_input_ids")) is not None:
            (own, counts), (others, other_counts) = (self._packed(each.cpu()) for each in (labels, given))
            width = int(counts.max())
            if not (torch.equal(counts, other_counts) and torch.equal(own[:, :width], others[:, :width])):
                raise UsageError("decoder_input_ids are not the blank and then the labels. Pass the labels alone.")

    def _packed(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Negative ids, the blank and the pad token are padding."""
        labels, pad = labels.int(), self.config.pad_token_id
        return pack_labels(
            labels if pad is None else torch.where(labels == pad, -1, labels), self.config.blank_token_id
        )

    def _loss(self, encoded: Tensor, mask: Tensor | None, labels: Tensor, fed: Tensor | None, options: Any) -> Tensor:
        blank, (packed, tokens) = self.config.blank_token_id, self._packed(labels.to(encoded.device))
        frames = (
            full_lengths(len(encoded), encoded.shape[1], encoded.device)
            if mask is None
            else mask.sum(-1, dtype=torch.int32)
        )
        predicted = self.decoder(F.pad(packed[:, :-1], (1, 0), value=blank) if fed is None else fed)
        return transducer_loss(
            self.join, encoded, predicted, packed, frames, tokens, blank=blank, durations=self.durations, **options
        )
