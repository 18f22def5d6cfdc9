"""Speaker embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import XVectorOutput

from ...ops.classes import cross_entropy, is_class
from ...ops.pooling import mean_and_deviation_over_time
from ...ops.precision import at_least_float32, full_precision
from ..port import Ported
from .classification import Classifier


class TDNNLayer(Ported):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """Shifted copies through the linear layer. Stock's dilated convolution is reported to be wrong on Gaudi."""
        frames = hidden_states.shape[1] - (self.kernel_size - 1) * self.dilation
        taps = [hidden_states[:, tap * self.dilation :][:, :frames] for tap in range(self.kernel_size)]
        return self.activation(self.kernel(torch.cat(taps, dim=-1)))


class AMSoftmaxLoss(Ported):
    def forward(self, hidden_states: Tensor, labels: Tensor) -> Tensor:
        with full_precision(hidden_states.device):
            cosines = F.normalize(at_least_float32(hidden_states), dim=1) @ F.normalize(
                at_least_float32(self.weight), dim=0
            )
            labels = labels.flatten()
            logits = self.scale * torch.where(is_class(labels, self.num_labels), cosines - self.margin, cosines)
        return cross_entropy(logits, labels)


class ForXVector(Classifier):
    task = "speaker"
    output_class = XVectorOutput

    def fewest_frames(self) -> int:
        return 1 + sum((layer.kernel_size - 1) * layer.dilation for layer in self.tdnn)

    def _classify(self, hidden: Tensor, frames: Tensor | None, labels: Tensor | None) -> dict[str, Tensor | None]:
        hidden = self.projector(hidden)
        if (missing := self.fewest_frames() - hidden.shape[1]) > 0:
            frames = torch.zeros(len(hidden), dtype=torch.int32, device=hidden.device)
            hidden = F.pad(hidden, (0, 0, 0, missing))
        for layer in self.tdnn:
            hidden = layer(hidden)
        # Stock forgets the dilation here, and so pools some frames of padding.
        lost = self.fewest_frames() - 1 if self.exact_padding else sum(layer.kernel_size - 1 for layer in self.tdnn)
        lengths = None if frames is None else (frames - lost).clamp(0, hidden.shape[1])
        embeddings = self.feature_extractor(mean_and_deviation_over_time(hidden, lengths).to(hidden.dtype))
        logits = self.classifier(embeddings)
        loss = None if labels is None else self.objective(logits, self._clip_labels(labels, frames, logits.device))
        return {"loss": loss, "logits": logits, "embeddings": embeddings}
