"""A port of a model unlike any in the package: filter banks in, a strided encoder, and a head of another name.

It is the worked example of docs/extending.md. The first part stands in for a modeling file of transformers.
"""

import numpy as np
import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from optimum_gaudi.models.ctc import CTCHead
from optimum_gaudi.models.frontend import Frontend
from optimum_gaudi.models.port import build_port
from optimum_gaudi.ops.lengths import mask_to_lengths, zero_padding


class BankConfig(PretrainedConfig):
    model_type = "bank"
    vocab_size, initializer_range = 32, 0.02
    ctc_loss_reduction, ctc_zero_infinity = "mean", False


class BankForCTC(PreTrainedModel):
    config_class, main_input_name = BankConfig, "input_features"

    def __init__(self, config):
        super().__init__(config)
        self.subsample = nn.Conv1d(20, 24, 3, stride=2, padding=1)
        self.ctc_head = nn.Linear(24, config.vocab_size)
        self.post_init()

    def forward(self, input_features):
        return self.ctc_head(self.subsample(input_features.mT).mT.tanh())


stock_class = BankForCTC


class FilterBankFrontend(Frontend):
    input_name = "input_features"
    samples_per_position = 160
    samples_per_frame = 320

    def features(self, waveform):
        windows = waveform[: len(waveform) // 160 * 160].reshape(-1, 160)
        return np.log1p(np.abs(np.fft.rfft(windows))[:, :20]).astype(np.float32)

    def frames(self, positions):
        return (positions + 1) // 2


class _ForCTC(CTCHead):
    head_layers = ("ctc_head",)
    heavy_layers = (("subsample", None),)
    input_names = ("input_features", "attention_mask", "labels")

    def forward(self, input_features, attention_mask=None, labels=None, return_dict=None):
        real = zero_padding(input_features, None if attention_mask is None else mask_to_lengths(attention_mask))
        logits = self.ctc_head(torch.tanh(self.subsample(real.to(self.dtype).mT).mT))
        output = self.ctc_output(logits, self.frame_lengths(input_features, attention_mask), labels)
        return self._as_requested(output, return_dict)

    def freeze_feature_encoder(self):
        """The filter bank has no weights."""


PORT = build_port({stock_class: _ForCTC}, FilterBankFrontend, __name__)
