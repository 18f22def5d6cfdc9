"""Real recordings, in runs of minutes each: every recipe learns, and long audio is heard as well as its clips."""

import json
import shutil
import subprocess
import sys

import jiwer
import numpy as np
import pytest
import scipy.signal
import soundfile
import soxr
from transformers import AutoProcessor, WhisperForConditionalGeneration

import optimum_gaudi
from optimum_gaudi import Transcriber, evaluate
from optimum_gaudi.cli import main
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

from .cli.test_other_recipes import classify
from .helpers import REAL_MODEL, ROOT, finetune, finetune_command, read_all
from .simulator import run_on_card
from .test_real_speech import REAL_WHISPER, clips

pytestmark = pytest.mark.long

DIGITS_RECIPE = {"max_steps": 200, "per_device_train_batch_size": 8, "learning_rate": 1e-4, "warmup_steps": 20}

STOCK_ONLY = """
import json, sys, soundfile, soxr, torch
sys.modules["optimum_gaudi"] = None
from transformers import AutoModelForCTC, AutoProcessor
model, processor = AutoModelForCTC.from_pretrained(sys.argv[1]), AutoProcessor.from_pretrained(sys.argv[1])
texts = []
for path in sys.argv[2:]:
    audio = soxr.resample(*soundfile.read(path, dtype="float32"), 16000)
    with torch.no_grad():
        logits = model(**processor(audio=audio, sampling_rate=16000, return_tensors="pt")).logits
    texts.append(processor.decode(logits[0].argmax(-1)))
print(json.dumps(texts))
"""


def test_finetuning_on_digits_and_reading_the_result_on_stock_and_the_simulated_card(speech, tmp_path, capsys):
    assert main(["evaluate", str(speech / "digits"), "--model", REAL_MODEL, "--json", "--device", "cpu"]) == 0
    assert json.loads(capsys.readouterr().out)["wer"] > 0.7
    flags = DIGITS_RECIPE | {"mask_time_prob": 0, "max_graphs": 8, "save_strategy": "no"}
    results = finetune(REAL_MODEL, speech / "digits", tmp_path, **flags)
    print(results)
    assert results["eval_wer"] < 0.08

    paths, said = clips(speech / "digits", "test")
    stock = subprocess.run([sys.executable, "-c", STOCK_ONLY, tmp_path, *paths], check=True, stdout=subprocess.PIPE)
    expected = json.loads(stock.stdout)
    assert Transcriber.from_pretrained(tmp_path, device="cpu", dtype="float32")(paths) == expected
    assert results["eval_wer"] == jiwer.wer(said, expected)
    command = ["-m", "optimum_gaudi", "transcribe", *paths, "--model", tmp_path, "--dtype", "float32"]
    assert [line.split("\t")[1] for line in run_on_card(*command, mode="lazy").stdout.splitlines()] == expected


def test_classifying_digits(speech, tmp_path):
    flags = DIGITS_RECIPE | {
        "max_steps": 400,
        "use_weighted_layer_sum": True,
        "mask_time_prob": 0,
        "layerdrop": 0,
        "max_graphs": 8,
        "save_strategy": "no",
    }
    results = classify(REAL_MODEL, speech / "digits", tmp_path, label_column_name="transcription", bf16=None, **flags)
    print(results)
    assert results["eval_accuracy"] >= 0.95


def test_pretraining_from_scratch_beats_chance_on_unseen_speakers_without_collapse(speech, tmp_path):
    command = ["pretrain", f"--config_name={ROOT / 'examples/speech-pretraining/small.json'}", "--save_strategy=no"]
    command += [f"--dataset_name={speech / 'librispeech-mp3'}", "--validation_split_percentage=10", "--report_to=none"]
    command += ["--max_duration_in_seconds=5", "--batch_seconds=20", "--learning_rate=2e-3", "--mask_time_length=5"]
    results = []
    for name, flags in (("untrained", ["--max_steps=1", "--learning_rate=0"]), ("trained", ["--max_steps=600"])):
        assert main([*command, f"--output_dir={tmp_path / name}", "--device=cpu", *flags]) == 0
        results.append(json.loads((tmp_path / name / "all_results.json").read_text()))
    print(results)
    untrained, trained = results
    assert trained["eval_accuracy"] > 3 * untrained["eval_accuracy"] and trained["eval_perplexity"] > 20


def test_finetuning_whisper_on_digits_lowers_its_wer_and_stock_loads_it(speech, tmp_path):
    before = evaluate(Transcriber.from_pretrained(REAL_WHISPER, device="cpu", language="en"), speech / "digits")["wer"]
    flags = {"max_steps": 30, "learning_rate": 5e-5, "freeze_encoder": True, "language": "en", "save_strategy": "no"}
    results = finetune(REAL_WHISPER, speech / "digits", tmp_path, bf16=None, generation_max_length=16, **flags)
    print(before, results)
    assert results["eval_wer"] < before / 2
    model, processor = (
        WhisperForConditionalGeneration.from_pretrained(tmp_path),
        AutoProcessor.from_pretrained(tmp_path),
    )
    paths = clips(speech / "digits", "test")[0][::25]
    audio = [soxr.resample(*soundfile.read(path, dtype="float32"), 16_000) for path in paths]
    tokens = model.generate(processor(audio=audio, sampling_rate=16_000, return_tensors="pt").input_features)
    expected = [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]
    assert Transcriber.from_pretrained(tmp_path, device="cpu", dtype="float32")(paths) == expected


def test_a_real_checkpoint_trains_on_the_simulated_card(speech, tmp_path):
    flags = {"max_steps": 3, "max_train_samples": 8, "max_eval_samples": 4, "layerdrop": 0.1, "save_strategy": "no"}
    command = finetune_command(REAL_MODEL, speech / "digits", tmp_path, **flags)
    results = json.loads(run_on_card("-m", "optimum_gaudi", *command, mode="lazy").stdout)
    assert results["cpu_fallbacks"] == results["nonfinite_steps"] == 0 < results["train_loss"]


def test_a_file_of_joined_clips_scores_and_times_its_words_as_they_do(speech, tmp_path):
    utterances = sorted(Corpus.open(speech / "librispeech", ReadOptions()).select(), key=lambda clip: clip.id)
    audio, said = read_all(clip.audio for clip in utterances), " ".join(clip.text for clip in utterances)
    soundfile.write(tmp_path / "joined.flac", np.concatenate(audio), 16_000)
    transcriber = Transcriber.from_pretrained(REAL_MODEL, device="cpu")
    separate, joined = transcriber.transcribe(audio), transcriber.transcribe(tmp_path / "joined.flac")
    wer = [
        jiwer.wer([clip.text for clip in utterances], [each.text for each in separate]),
        jiwer.wer(said, joined.text),
    ]

    offsets = np.cumsum([0, *map(len, audio)]) / 16_000
    words = [
        (word.word, word.start + offset) for each, offset in zip(separate, offsets, strict=False) for word in each.words
    ]
    (chunks,) = jiwer.process_words(" ".join(word for word, _ in words), joined.text).alignments
    errors = [
        abs(words[chunk.ref_start_idx + index][1] - joined.words[chunk.hyp_start_idx + index].start)
        for chunk in chunks
        if chunk.type == "equal"
        for index in range(chunk.ref_end_idx - chunk.ref_start_idx)
    ]
    on_time = np.mean(np.array(errors) <= 0.06)
    print(f"WER: separate {wer[0]:.2%}, joined {wer[1]:.2%}; {on_time:.1%} of {len(errors)} words within 60 ms")
    assert wer[1] <= wer[0] + 0.015 and on_time >= 0.95


def test_augmentation_helps_in_other_noises_and_rooms(speech, tmp_path):
    """The test clips are degraded here, by other code and other recordings than training's."""
    taught = {"noise": ["birds", "rain"], "rir": ["studio", "church", "seminar-room"]}
    unheard = {kind: [] for kind in taught}
    for kind, names in taught.items():
        (tmp_path / kind).mkdir()
        for path in sorted((speech / kind).iterdir()):
            shutil.copy(path, tmp_path / kind) if path.stem in names else unheard[kind].extend(read_all([path]))
    (paths, said), draw, degraded = clips(speech / "digits", "test"), np.random.default_rng(0), []
    for n, path in enumerate(paths):
        clip, room = soxr.resample(*soundfile.read(path), 16_000), unheard["rir"][n % 2]
        clip = scipy.signal.fftconvolve(clip, room)[np.abs(room).argmax() :][: len(clip)]
        noise = unheard["noise"][n // 2 % 2][draw.integers(400_000) :][: len(clip)]
        degraded.append(clip + noise * clip.std() / noise.std() / 10 ** (draw.uniform(0, 10) / 20))
    rates = []
    for extra in ({}, {"speed_factors": [0.9, 1, 1.1], "noise_dir": tmp_path / "noise", "rir_dir": tmp_path / "rir"}):
        flags = DIGITS_RECIPE | {"max_steps": 400, "mask_time_prob": 0, "save_strategy": "no", "report_to": "none"}
        output = tmp_path / str(len(extra))
        clean = optimum_gaudi.finetune(REAL_MODEL, speech / "digits", output, device="cpu", **flags, **extra)[
            "eval_wer"
        ]
        rates.append((clean, jiwer.wer(said, Transcriber.from_pretrained(output, device="cpu")(degraded))))
        print("clean and degraded:", rates[-1])
    plain, augmented = rates
    assert augmented[1] <= 0.75 * plain[1] and augmented[0] <= plain[0] + 0.01
