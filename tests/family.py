"""Every ported model and head, with batches for it and stock's verdict on each clip alone."""

from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from transformers.models.wav2vec2.modeling_wav2vec2 import _sample_negative_indices

from .helpers import frames_in, model_pair, random_batch

_HEADS = ("Model", "ForCTC", "ForSequenceClassification", "ForAudioFrameClassification", "ForXVector")
_STABLE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}
_FEW_BUCKETS = {"num_buckets": 16, "max_bucket_distance": 20}
_CONFORMER = {"conv_depthwise_kernel_size": 5, "conformer_conv_dropout": 0.0}
_BERT = _CONFORMER | {
    "feature_projection_input_dim": 16,
    "left_max_position_embeddings": 6,
    "right_max_position_embeddings": 2,
}
# One row per model: its class prefix, its heads, and what its tiny config needs.
MODELS = [
    ("Wav2Vec2", (*_HEADS, "ForPreTraining"), {}),
    ("Hubert", _HEADS[:3], {}),
    ("Data2VecAudio", _HEADS, {"num_conv_pos_embeddings": 3, "conv_pos_kernel_size": 5}),
    ("UniSpeech", _HEADS[:3], {}),
    ("UniSpeechSat", _HEADS, {}),
    ("WavLM", _HEADS, _FEW_BUCKETS),
    ("Wav2Vec2Conformer", (*_HEADS, "ForPreTraining"), _CONFORMER),
    ("Wav2Vec2Bert", _HEADS, _BERT),
    *([("Parakeet", ("Model", "ForCTC"), {})] if hasattr(transformers, "ParakeetForCTC") else []),
]
# Of the models that take filter banks: the samples of one position.
_HOPS, BINS = {"Wav2Vec2Bert": 320, "Parakeet": 160}, 16
_VARIANTS = {
    "adapter": ("Wav2Vec2", "ForCTC", {"add_adapter": True, "num_adapter_layers": 1}),
    "xvector-adapter": ("Wav2Vec2", "ForXVector", {"add_adapter": True, "num_adapter_layers": 1}),
    "mms": ("Wav2Vec2", "ForCTC", _STABLE | {"adapter_attn_dim": 4}),
    "layer-sum": ("Wav2Vec2", "ForSequenceClassification", _STABLE | {"use_weighted_layer_sum": True}),
    "hubert-layer-sum": ("Hubert", "ForSequenceClassification", _STABLE | {"use_weighted_layer_sum": True}),
    "hubert-batch-norm": ("Hubert", "ForCTC", {"conv_pos_batch_norm": True, "feat_proj_layer_norm": False}),
    "wavlm-large": ("WavLM", "ForXVector", _STABLE | _FEW_BUCKETS | {"use_weighted_layer_sum": True}),
    "conformer-rotary": ("Wav2Vec2Conformer", "ForCTC", _CONFORMER | {"position_embeddings_type": "rotary"}),
    "bert-adapter": (
        "Wav2Vec2Bert",
        "ForCTC",
        _BERT
        | {"add_adapter": True, "use_intermediate_ffn_before_adapter": True, "position_embeddings_type": "rotary"},
    ),
}
_SIZES = {
    "num_labels": 3,
    "classifier_proj_size": 8,
    "tdnn_dim": [8, 8, 10],
    "tdnn_kernel": [3, 2, 1],
    "tdnn_dilation": [1, 3, 1],
    "xvector_output_dim": 6,
    "num_codevectors_per_group": 4,
    "codevector_dim": 8,
    "proj_codevector_dim": 6,
    "num_negatives": 5,
}


@dataclass
class Case:
    id: str
    prefix: str
    head: str
    config: dict = field(default_factory=dict)

    @property
    def stock_class(self):
        return getattr(transformers, (self.prefix + self.head).replace("ParakeetModel", "ParakeetEncoder"))

    @property
    def input_name(self):
        return "input_features" if self.prefix in _HOPS else "input_values"

    @property
    def learns_a_position_bias(self):
        is_rotary = self.config.get("position_embeddings_type") == "rotary"
        return self.prefix in ("WavLM", "Wav2Vec2Conformer", "Wav2Vec2Bert", "Parakeet") and not is_rotary

    def positions(self, samples):
        return frames_in(samples) * 320 // _HOPS[self.prefix] if self.prefix in _HOPS else samples

    def inputs(self, batch):
        return {name: batch[name] for name in (self.input_name, "attention_mask") if name in batch}

    def pair(self, **overrides):
        # The diversity loss is a batch statistic, so it has no value for a clip alone.
        own = {"mask_time_prob": 0.5, "mask_time_length": 2, "diversity_loss_weight": 0.0}
        return model_pair(
            self.stock_class, **_SIZES | (own if self.head == "ForPreTraining" else {}) | self.config | overrides
        )

    def batch(self, lengths, width=None, seed=0):
        width, random = width or max(lengths), np.random.default_rng(seed)
        batch = random_batch(lengths, width, seed, label_width=12)
        rows, frames = len(lengths), frames_in(width)
        if self.prefix in _HOPS:
            mask = torch.arange(self.positions(width)) < torch.tensor(list(map(self.positions, lengths)))[:, None]
            noise = torch.tensor(random.normal(size=(*mask.shape, BINS))).float()
            batch = {"input_features": torch.where(mask[:, :, None], noise, 9 * noise), "labels": batch["labels"]}
            batch["attention_mask"] = mask.long()
        if self.head in ("Model", "ForPreTraining"):
            del batch["labels"]
        elif self.head == "ForAudioFrameClassification":
            batch["labels"] = torch.eye(3)[random.integers(3, size=(rows, frames))]
        elif self.head != "ForCTC":
            batch["labels"] = torch.tensor(random.integers(3, size=rows))
        if self.head == "ForPreTraining":
            real = np.arange(frames) < np.array([frames_in(length) for length in lengths])[:, None]
            mask = ((random.random(real.shape) < 0.5) | (np.arange(frames) < 2)) & real
            np.random.seed(seed)
            negatives = _sample_negative_indices(mask.shape, 5, mask | (np.arange(frames) < 2))
            batch |= {"mask_time_indices": torch.tensor(mask), "sampled_negative_indices": torch.tensor(negatives)}
        return batch

    def clips(self, batch):
        """Each row that has audio, as a batch of one without padding."""
        for row, mask in enumerate(batch["attention_mask"]):
            if frames := (int if self.prefix in _HOPS else frames_in)(int(mask.sum())):
                clip = {name: tensor[row : row + 1] for name, tensor in batch.items() if name != "attention_mask"}
                clip[self.input_name] = clip[self.input_name][:, mask.bool()]
                if self.prefix == "Parakeet":  # Stock has no loss without one.
                    clip["attention_mask"] = mask[mask.bool()][None]
                if self.head == "ForCTC":
                    clip["labels"] = clip["labels"][clip["labels"] >= 0][None]
                if self.head == "ForAudioFrameClassification":
                    clip["labels"] = clip["labels"][:, :frames]
                if self.head == "ForPreTraining":
                    negatives = clip["sampled_negative_indices"][:, :frames] % batch["mask_time_indices"].shape[1]
                    clip |= {
                        "mask_time_indices": clip["mask_time_indices"][:, :frames],
                        "sampled_negative_indices": negatives,
                    }
                yield row, clip

    def loss_alone(self, outputs):
        """The batch's loss from stock's outputs on each clip."""
        losses = torch.stack([output.loss for output in outputs])
        if self.head == "ForAudioFrameClassification":
            frames = torch.tensor([output.logits.shape[1] for output in outputs])
            return (losses * frames).sum() / frames.sum()
        return losses.sum() if self.head == "ForPreTraining" else losses.mean()


CASES = [Case(prefix + head, prefix, head, config) for prefix, heads, config in MODELS for head in heads]
CASES += [Case(name, *variant) for name, variant in _VARIANTS.items()]
WITH_LOSS = [case for case in CASES if case.head != "Model"]
WITH_CTC = [case for case in CASES if case.head == "ForCTC"]
BY_ID = {case.id: case for case in CASES}


def case_id(case):
    return case.id


def without_noise(model):
    """Training mode, but with no Gumbel noise and no batch statistics: neither can be compared clip by clip."""
    for module in model.train().modules():
        if isinstance(module, torch.nn.BatchNorm1d) or hasattr(module, "codevectors"):
            module.eval()
    return model
