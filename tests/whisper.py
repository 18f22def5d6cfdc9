"""A tiny Whisper with a 1 s window and a byte vocabulary."""

import copy
import json

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperTokenizer,
)

from optimum_gaudi import adapt_model
from optimum_gaudi.execution.decoding import Batch, Slot
from optimum_gaudi.inference.pipelines.whisper.pipeline import WhisperPipeline
from optimum_gaudi.models.whisper.decoding.search import Written

SPECIAL = "endoftext startoftranscript en zh de translate transcribe startoflm startofprev nospeech notimestamps"
IDS = {name: 256 + index for index, name in enumerate(SPECIAL.split())}
END, FIRST_TIMESTAMP = IDS["endoftext"], IDS["notimestamps"] + 1
TOKEN_IDS = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": END + 1}
NOISE = {"dropout": 0.1, "attention_dropout": 0.1, "encoder_layerdrop": 0.3, "decoder_layerdrop": 0.3}
NOISE |= {"apply_spec_augment": True, "mask_time_prob": 0.3, "mask_feature_prob": 0.3, "mask_feature_length": 2}


def stock_whisper(seed=2, **overrides):
    torch.manual_seed(seed)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
    }
    sizes |= {"vocab_size": FIRST_TIMESTAMP + 51, "d_model": 16, "num_mel_bins": 10, "init_std": 0.5}
    sizes |= {"max_source_positions": 50, "max_target_positions": 40, "begin_suppress_tokens": None}
    model = WhisperForConditionalGeneration(WhisperConfig(**sizes | TOKEN_IDS | overrides))
    assert type(model).__module__.startswith("transformers."), "the oracle must be stock"
    with torch.no_grad():  # So that rows end, and at different lengths.
        model.proj_out.weight[END] = 2 * torch.randn(model.config.d_model) * model.config.init_std
    model.generation_config = GenerationConfig(
        **TOKEN_IDS,
        max_length=40,
        suppress_tokens=[1, 2, *range(END + 1, FIRST_TIMESTAMP - 1)],
        begin_suppress_tokens=[220, END],
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": IDS[code] for code in ("en", "zh", "de")},
        task_to_id={task: IDS[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=FIRST_TIMESTAMP - 1,
        max_initial_timestamp_index=10,
        forced_decoder_ids=[[1, None], [2, IDS["transcribe"]]],
        alignment_heads=[[0, 1], [1, 0]],
    )
    return model.eval()


def whisper_pair(untimed=True, **overrides):
    """A random model writes timestamps unasked, which makes stock decode again; `untimed` suppresses them."""
    stock = stock_whisper(**overrides)
    if untimed:
        stock.generation_config.suppress_tokens += range(FIRST_TIMESTAMP - 1, stock.config.vocab_size)
    return stock, adapt_model(copy.deepcopy(stock))


def features(rows, seed=0):
    noise = torch.randn(rows, 10, 101, generator=torch.Generator().manual_seed(seed))
    return noise[..., 1:] + 2 * noise[..., :1]  # Noise alone would sound the same in every row.


def whisper_batch(lengths, width=None, seed=0):
    labels = torch.randint(3, 256, (len(lengths), width or max(lengths)), generator=torch.Generator().manual_seed(seed))
    labels[torch.arange(labels.shape[1]) >= torch.tensor(lengths)[:, None]] = -100
    return {"input_features": features(len(lengths), seed), "labels": labels}


def write_whisper(folder, untimed=True, seconds=1, **overrides):
    sizes = {"max_source_positions": 50 * seconds, "vocab_size": FIRST_TIMESTAMP + 50 * seconds + 1}
    whisper_pair(untimed, **sizes | overrides)[0].save_pretrained(folder)
    vocabulary = {token: id for id, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = WhisperTokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"), pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in list(IDS)[1:]]})
    tokenizer.save_pretrained(folder)
    WhisperFeatureExtractor(feature_size=10, chunk_length=seconds).save_pretrained(folder)
    return folder


def script(monkeypatch, write):
    """`write(audio, request)` stands in for the decoder. It gives tokens, times as floats, and perhaps figures."""

    def advance(batch):
        for slot in list(batch._busy.values()):
            request, reply = slot.request, write(slot.audio, slot.request)
            tokens, figures = reply if isinstance(reply, tuple) else (reply, {})
            tokens = [FIRST_TIMESTAMP + round(each * 50) if isinstance(each, float) else each for each in tokens]
            room = request.limit - len(request.context) - len(request.prompt)
            batch._resume(slot, Written(tokens[:room], -0.1, 0.0, len(tokens) >= room, 1)._replace(**figures))

    monkeypatch.setattr(WhisperPipeline, "features", lambda _, audio: torch.tensor(audio))
    monkeypatch.setattr(Slot, "encode", lambda slot, made: setattr(slot, "audio", made.numpy()))
    monkeypatch.setattr(Batch, "advance", advance)


def without_padding(rows):
    return [[token for token in row if token != END] for row in rows.tolist()]
