"""Tiny models with the real strides (400 samples make a frame, 1 s makes 49), and data for them."""

import copy
import csv
import json
import string
from pathlib import Path

import numpy as np
import soundfile
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoFeatureExtractor,
    AutoTokenizer,
    Wav2Vec2Config,
    Wav2Vec2CTCTokenizer,
    Wav2Vec2FeatureExtractor,
    Wav2Vec2ForCTC,
)

from optimum_gaudi import adapt_model
from optimum_gaudi.cli import main
from optimum_gaudi.execution.preparation import Preparation

ROOT = Path(__file__).parent.parent
REAL_MODEL = "facebook/wav2vec2-base-960h"
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
ARCHITECTURES = {
    f"{norm}-{'stable' if stable else 'post'}": {
        "feat_extract_norm": norm,
        "do_stable_layer_norm": stable,
        "conv_bias": stable,
    }
    for norm in ("group", "layer")
    for stable in (False, True)
}
DROPOUTS = ("hidden_dropout", "activation_dropout", "attention_dropout", "feat_proj_dropout", "final_dropout")
RANDOMNESS = dict.fromkeys(DROPOUTS, 0.1) | {
    "layerdrop": 0.3,
    "mask_time_prob": 0.3,
    "mask_time_length": 3,
    "mask_feature_prob": 0.2,
    "mask_feature_length": 2,
}


def tiny_config(config_class=Wav2Vec2Config, **overrides):
    sizes = {
        "vocab_size": len(TOKENS),
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 24,
        "conv_dim": [12] * 7,
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
        "initializer_range": 0.2,
        "ctc_loss_reduction": "mean",
    }
    still = dict.fromkeys((*DROPOUTS, "layerdrop", "mask_time_prob"), 0.0)
    settings = sizes | still | overrides
    return _parakeet_config(config_class, settings) if "Parakeet" in config_class.__name__ else config_class(**settings)


def _parakeet_config(config_class, settings):
    """Its encoder halves the positions twice, not three times, to leave short clips frames for their labels."""
    encoder = {"num_mel_bins": 16, "subsampling_factor": 4, "subsampling_conv_channels": 6, "conv_kernel_size": 5}
    encoder |= {"mask_time_length": 3} | settings | {"dropout": settings["hidden_dropout"]}
    if "Encoder" in config_class.__name__:
        return config_class(**encoder)
    own = {name: encoder.pop(name) for name in ("vocab_size", "pad_token_id", "attn_implementation") if name in encoder}
    return config_class(encoder_config=encoder, **{"pad_token_id": 0} | own)


def stock_model(model_class=Wav2Vec2ForCTC, **overrides):
    torch.manual_seed(0)
    model = model_class(tiny_config(model_class.config_class, **overrides))
    assert type(model).__module__.startswith("transformers."), "the oracle must be stock"
    with torch.no_grad():  # Gains of 1 and biases of 0 would hide a missing term.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm1d)):
            norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.5, 1.5)
    return model.eval()


def model_pair(model_class=Wav2Vec2ForCTC, exact_padding=True, **overrides):
    """A stock model and its adapted copy."""
    stock = stock_model(model_class, **overrides)
    return stock, adapt_model(copy.deepcopy(stock), exact_padding=exact_padding)


def frames_in(samples):
    return max((samples - 400) // 320 + 1, 0)


def random_batch(lengths, width=None, seed=0, label_width=None):
    """Noise with an offset, padded with loud garbage, and labels that fit each row."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
    noise = torch.randn(mask.shape, generator=generator)
    rows = [torch.randint(1, len(TOKENS), ((frames_in(n) + 3) // 4,), generator=generator) for n in lengths]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    labels = torch.nn.functional.pad(labels, (0, (label_width or labels.shape[1]) - labels.shape[1]), value=-100)
    return {"input_values": torch.where(mask, noise + 0.3, 9 * noise), "attention_mask": mask.long(), "labels": labels}


def clips_of(batch):
    """Each row as a batch of one, without padding or mask."""
    for values, mask, labels in zip(batch["input_values"], batch["attention_mask"], batch["labels"], strict=True):
        yield {"input_values": values[mask.bool()][None], "labels": labels[labels >= 0][None]}


def examples(lengths):
    """A dataset of a caller's own: one dict per clip, unpadded."""
    return [{name: tensor[0] for name, tensor in clip.items()} for clip in clips_of(random_batch(lengths))]


def pad_examples(rows):
    """A collator of a caller's own, which pads to the longest clip."""
    values, labels = ([row[name] for row in rows] for name in ("input_values", "labels"))
    return {
        "input_values": pad_sequence(values, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(clip).long() for clip in values], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def gradients(model):
    return {name: p.grad.detach().cpu().clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def prepared(model):
    """The copy of `model` that inference runs on."""
    return Preparation()(model, model.dtype)


def operators_of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return {event.key for event in profile.key_averages()}


def write_checkpoint(folder, tokens=TOKENS, **overrides):
    stock_model(vocab_size=len(tokens), **overrides).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def tones(text, rate=16_000):
    """Speech that a tiny model can learn: 0.1 s of one pitch per character."""
    time = np.arange(rate // 10) / rate
    return np.concatenate([0.5 * np.sin(2 * np.pi * 400 * (1 + " abcd".find(c) % 9) * time) for c in text.lower()])


def any_sound(steps, state):
    """In Silero's place, it takes that for a voice."""
    return (steps[:, 64:].abs().amax(1) > 0).float(), state


def write_corpus(folder, texts=None, test_clips=5):
    """A folder with metadata.csv, whose last `test_clips` clips are the split "test"."""
    words = ["ab", "cab", "dab", "bad", "cd", "abcd", "dc"]
    texts = texts or [" ".join(words[(3 * i + j) % 7] for j in range(1 + i % 3)) for i in range(19)]
    folder.mkdir(exist_ok=True)
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        manifest = csv.writer(file)
        manifest.writerow(["file_name", "text", "split"])
        for index, text in enumerate(texts):
            level = 0.99 ** texts[:index].count(text)  # A text that is said again is another recording.
            soundfile.write(folder / f"clip{index:02}.wav", level * tones(text), 16_000)
            manifest.writerow([f"clip{index:02}.wav", text, "train" if index < len(texts) - test_clips else "test"])
    return folder


def stock_transcripts(name, waveforms):
    """The oracle: stock transformers, one clip at a time, in fp32."""
    model = Wav2Vec2ForCTC.from_pretrained(name).eval()
    assert type(model).__module__.startswith("transformers."), "the oracle must be stock"
    extractor, tokenizer = AutoFeatureExtractor.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = (extractor(waveform, sampling_rate=16_000, return_tensors="pt").input_values for waveform in waveforms)
    with torch.no_grad():
        return [tokenizer.decode(model(values).logits[0].argmax(-1)) for values in inputs]


def read_all(paths):
    return [soundfile.read(path, dtype="float32")[0] for path in paths]


def finetune_command(checkpoint, corpus, output, **flags):
    flags = {"max_steps": 2, "per_device_train_batch_size": 4, "max_graphs": 2, "report_to": "none"} | flags
    command = ["finetune", "--model_name_or_path", checkpoint, "--dataset_name", corpus, "--output_dir", output]
    return [str(word) for word in command] + [f"--{name}={value}" for name, value in flags.items() if value is not None]


def finetune(checkpoint, corpus, output, device="cpu", **flags):
    """Run the command, and return all_results.json."""
    assert main(finetune_command(checkpoint, corpus, output, **{"device": device, "bf16": False} | flags)) == 0
    return json.loads((output / "all_results.json").read_text())


def logged_losses(output):
    return [row["loss"] for row in history(output) if "loss" in row]


def weights(folder):
    return load_file(folder / "model.safetensors")


def history(output):
    return json.loads((output / "trainer_state.json").read_text())["log_history"]


def accept_any_alignment(monkeypatch):
    """A random model finds no transcript's words."""
    monkeypatch.setattr("optimum_gaudi.inference.pipelines.align.aligner._LEAST_MEAN_CONFIDENCE", 0)


def files_in(folder):
    """The content of each that is not hidden, at any depth."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
