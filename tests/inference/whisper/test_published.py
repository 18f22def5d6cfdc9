"""Published checkpoints on real recordings. `pytest -s` prints the figures."""

import difflib
import re
from functools import partial

import jiwer
import numpy as np
import pytest
from transformers import AutoProcessor, WhisperForConditionalGeneration

from optimum_gaudi import Transcriber, finetune
from optimum_gaudi.jobs.english import english_normalizer

from ...test_real_speech import REAL_WHISPER, clips
from .test_voice import audio_of

pytestmark = pytest.mark.slow

BASE = "openai/whisper-base"
load = partial(Transcriber.from_pretrained, device="cpu")


def wer(said, heard):
    normalize = english_normalizer([BASE])
    return jiwer.wer(normalize(said), normalize(heard))


def test_noise_silence_and_music_get_no_text_and_a_quiet_voice_keeps_its_own(speech):
    transcriber = load(BASE)
    assert set(transcriber([np.zeros(160_000), *(speech / "noise").iterdir()])) == {""}
    assert all(len(text.split()) <= 3 for text in transcriber([*(speech / "music").iterdir()]))
    quiet = audio_of(speech / "formats/audio/fleurs-en-000.ogg")
    late = np.concatenate([audio_of(speech / "noise/rain.ogg"), audio_of(speech / "formats/audio/fleurs-de-001.ogg")])
    english, german = transcriber.transcribe([quiet, late])
    assert "styles in the West could lag behind" in english.text and len(english.text.split()) == 19
    assert german.language == "de" and german.segments[0].start > 35


def test_word_times_are_close_to_a_forced_aligners(speech):
    transcriber, errors = load(BASE, language="en", word_timestamps=True), []
    for path in (speech / "align").glob("*.flac"):
        tier = path.with_suffix(".TextGrid").read_text().partition('"words"')[2].partition('"phones"')[0]
        known = re.findall(r'([\d.]+)\s+([\d.]+)\s+"([a-z\']+)"', tier)
        words = transcriber.transcribe(path).words
        texts = [word for *_, word in known], [re.sub("[^a-z']", "", word.word.lower()) for word in words]
        for first, second, count in difflib.SequenceMatcher(None, *texts, autojunk=False).get_matching_blocks():
            errors += [np.float64(known[first + n][:2]) - words[second + n][1:3] for n in range(count)]
    print(len(errors), "words; median errors of starts and ends:", medians := np.median(np.abs(errors), 0))
    assert len(errors) > 100 and medians.max() <= 0.12


def test_a_hotword_mends_a_rare_name(speech):
    crew = audio_of(speech / "long/columbia.ogg")[29 * 16_000 : 52 * 16_000]
    plain, helped = (
        load(BASE, language="en", hotwords=names)(crew) for names in (None, ["Kalpana Chawla", "Ilan Ramon"])
    )
    assert all(name in helped and name not in plain for name in ("Chawla", "Ilan Ramon"))


@pytest.mark.long
def test_noise_between_clips_costs_little_and_no_segment_spans_it(speech):
    (paths, said), transcriber = clips(speech / "librispeech"), load(BASE, language="en")
    noises = [audio_of(path) for path in sorted((speech / "noise").iterdir())]
    parts = [part for n, path in enumerate(paths) for part in (audio_of(path), noises[n % 4][n * 6000 :][:144_000])]
    result = transcriber.transcribe(np.concatenate(parts))
    joined, apart = wer(" ".join(said), result.text), wer(" ".join(said), " ".join(transcriber(paths)))
    print(f"joined {joined:.2%}, apart {apart:.2%}; {result.skipped:.0f} s skipped")
    assert joined <= apart + 0.015
    middles = np.cumsum([len(part) for part in parts])[1::2] / 16_000 - 4.5
    assert not any(start < middle < end for _, start, end in result.segments for middle in middles)


@pytest.mark.long
@pytest.mark.parametrize("beams", [1, 5])
def test_without_fallback_short_clips_get_stocks_text(speech, beams):
    paths, processor = clips(speech / "librispeech")[0][::3], AutoProcessor.from_pretrained(BASE)
    stock = WhisperForConditionalGeneration.from_pretrained(BASE)
    features = processor(audio=list(map(audio_of, paths)), sampling_rate=16_000, return_tensors="pt").input_features
    tokens = [stock.generate(clip[None], num_beams=beams, language="en")[0].tolist() for clip in features]
    transcriber = load(BASE, dtype="float32", language="en", temperature=0, beam_size=beams)
    assert transcriber(paths) == [processor.decode(row, skip_special_tokens=True).strip() for row in tokens]
    rows = transcriber.model.generate(features, num_beams=beams, language="en")
    assert [row[row != 50257].tolist() for row in rows] == tokens


@pytest.mark.long
def test_finetuning_keeps_case_punctuation_and_times(speech, tmp_path):
    flags = {"language": "en", "max_steps": 200, "per_device_train_batch_size": 4, "save_strategy": "no"}
    finetune(REAL_WHISPER, speech / "formats/common_voice/en", tmp_path, device="cpu", logging_steps=10, **flags)
    losses = [float(loss) for loss in re.findall(r'"loss": ([\d.e-]+)', (tmp_path / "trainer_state.json").read_text())]
    said = (speech / "long/columbia.txt").read_text()
    before, after = (
        load(name, language="en").transcribe(speech / "long/columbia.ogg") for name in (REAL_WHISPER, tmp_path)
    )
    rates, marks = zip(
        *((wer(said, each.text), len(re.findall(r"[.?!](?!\S)", each.text))) for each in (before, after)), strict=True
    )
    spans = [sum(end - start for _, start, end in each.segments) for each in (before, after)]
    print(losses[0], losses[-1], rates, marks, spans, [sum(map(str.isupper, each.text)) for each in (before, after)])
    assert losses[-1] < losses[0] / 2 and rates[1] <= rates[0] + 0.03 and marks[1] >= 0.8 * marks[0]
    times = [time for _, *both in after.segments for time in both]
    assert times == sorted(times) and times[0] < 2 < 190 < times[-1] and spans[1] > 0.9 * spans[0]
