"""Tiny transducers, their checkpoints, and stock's decoding of one clip."""

import copy
import warnings

import pytest
import torch
import transformers

from optimum_gaudi import adapt_model

from .conformers import SUBWORDS, _parakeet_parts

KINDS = ["TDT", "RNNT"]
BLANK, PAD = len(SUBWORDS), len(SUBWORDS) - 1
needs_transducers = pytest.mark.skipif(not hasattr(transformers, "ParakeetForRNNT"), reason="needs transformers 5.12")


def stock_transducer(kind, bins=80, blank_bias=2.0, encoder=None, **overrides):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    sizes |= {"num_mel_bins": bins, "subsampling_conv_channels": 6, "conv_kernel_size": 5, "initializer_range": 0.3}
    sizes |= dict.fromkeys(["dropout", "layerdrop", "attention_dropout", "activation_dropout"], 0.0) | (encoder or {})
    own = {"vocab_size": BLANK + 1, "blank_token_id": BLANK, "pad_token_id": PAD, "decoder_hidden_size": 12}
    config = getattr(transformers, f"Parakeet{kind}Config")(encoder_config=sizes, **own | overrides)
    model = getattr(transformers, f"ParakeetFor{kind}")(config).eval()
    assert type(model).__module__.startswith("transformers."), "the oracle must be stock"
    with torch.no_grad():
        for parameter in model.parameters():  # Gains of 1 and biases of 0 would hide a missing term.
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
        for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm1d)):
            norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.5, 1.5)
        for parameter in (*model.decoder.parameters(), model.joint.head.weight):
            parameter.normal_(0, 0.6)
        # So that every token and duration gets its turn, and the blank more than others.
        logits = model(torch.randn(1, 400, bins), decoder_input_ids=torch.randint(BLANK, (1, 50))).logits
        model.joint.head.bias -= logits.mean((0, 1, 2))
        model.joint.head.bias[config.blank_token_id] += blank_bias
        model.joint.head.bias[[0, config.pad_token_id]] = -30
    model.generation_config.decoder_start_token_id = config.blank_token_id
    model.generation_config.suppress_tokens = list(range(config.vocab_size, model.joint.head.out_features)) or None
    return model


def transducer_pair(kind, **options):
    return (stock := stock_transducer(kind, **options)), adapt_model(copy.deepcopy(stock))


def write_transducer(folder, kind="TDT", **options):
    tokenizer, extractor = _parakeet_parts()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<blank>"]})
    for part in (stock_transducer(kind, **options), transformers.ParakeetProcessor(extractor, tokenizer)):
        part.save_pretrained(folder)
    return folder


class Stock:
    """The oracle: transformers on one clip at a time, in fp32."""

    def __init__(self, name, kind="TDT"):
        self.model = getattr(transformers, f"ParakeetFor{kind}").from_pretrained(name).eval()
        assert type(self.model).__module__.startswith("transformers."), "the oracle must be stock"
        self.processor = transformers.AutoProcessor.from_pretrained(name)

    def steps(self, waveform):
        """Each token or blank, with the frames by which it moves on."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            output = self.model.generate(**self.processor(waveform, sampling_rate=16_000))
        return list(zip(output.sequences[0, 1:].tolist(), output.durations[0, 1:].tolist(), strict=True))

    def __call__(self, waveform):
        ids = [token for token, _ in self.steps(waveform)]
        return " ".join(self.processor.decode(ids, skip_special_tokens=True, group_tokens=False).split())


def steps_of(transcriber, waveforms, monkeypatch, **options):
    """As `Stock.steps`, for clips that stay whole and differ in length."""
    from optimum_gaudi.inference.pipelines.transducer.pipeline import _TransducerStream

    found, add = {}, _TransducerStream.add

    def note(stream, chunk):
        found[chunk.samples] = [(int(token), int(advance)) for token, _, advance, _ in chunk.output]
        add(stream, chunk)

    with monkeypatch.context() as patch:
        patch.setattr(_TransducerStream, "add", note)
        transcriber(waveforms, vad=False, **options)
    return [found[len(each)] for each in waveforms]
