"""Tiny conformer checkpoints with the published feature extractors, and a tiny vocabulary of subwords."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .family import BY_ID
from .helpers import write_checkpoint

SUBWORDS = ["<unk>", "▁", *"abcd", "▁a", "▁c", "▁d", "ab", "▁ab", "▁cab", "<pad>"]
_MERGES = [("a", "b"), ("▁", "ab"), ("▁", "c"), ("▁c", "ab"), ("▁", "a"), ("▁", "d")]


def subword_tokenizer(kind=transformers.PreTrainedTokenizerFast):
    inner = Tokenizer(models.BPE({token: id for id, token in enumerate(SUBWORDS)}, _MERGES, unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return kind(tokenizer_object=inner, unk_token="<unk>", pad_token="<pad>")


def write_conformer(folder, prefix, **overrides):
    if prefix == "Parakeet":
        tokenizer, extractor = _parakeet_parts()
        own = {"vocab_size": len(SUBWORDS), "pad_token_id": len(SUBWORDS) - 1, "num_mel_bins": 80}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(write_checkpoint(folder / "letters"))
        is_bert = prefix == "Wav2Vec2Bert"
        extractor = transformers.SeamlessM4TFeatureExtractor() if is_bert else transformers.Wav2Vec2FeatureExtractor()
        own = {"feature_projection_input_dim": 160}
    for part in (BY_ID[f"{prefix}ForCTC"].pair(**own | overrides)[0], tokenizer, extractor):
        part.save_pretrained(folder)
    return folder


def _parakeet_parts():
    if "ParakeetForCTC" not in BY_ID:
        pytest.skip("needs transformers 4.57")
    try:
        extractor = transformers.ParakeetFeatureExtractor()
    except ImportError:
        pytest.skip("in this release Parakeet's feature extractor needs librosa")
    kind = getattr(transformers, "ParakeetTokenizer", None) or transformers.ParakeetTokenizerFast
    return subword_tokenizer(kind), extractor


class Stock:
    """The oracle: transformers on one clip at a time, in fp32."""

    def __init__(self, name):
        self.model = transformers.AutoModelForCTC.from_pretrained(name, torch_dtype=torch.float32).eval()
        assert type(self.model).__module__.startswith("transformers."), "the oracle must be stock"
        self.extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def logits(self, waveform):
        inputs = self.extractor(waveform, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)
        logits, real = self.model(**inputs).logits[0], inputs.attention_mask.sum(1)
        frames = getattr(self.model, "_get_subsampling_output_length", None)
        return logits[: int((frames or self.model._get_feat_extract_output_lengths)(real))]

    def __call__(self, waveforms):
        return [self.tokenizer.decode(self.logits(each).argmax(-1).tolist()).strip() for each in waveforms]
