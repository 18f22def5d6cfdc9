"""whisper-base on recordings that mix languages, repeat themselves, or begin with music. `-s` prints the figures."""

import csv
import itertools

import numpy as np
import pytest

from optimum_gaudi import Transcriber, transcribe
from optimum_gaudi.data.text.scoring import Score

from ...test_real_speech import clips
from .test_voice import audio_of

pytestmark = pytest.mark.long
PAUSE = np.zeros(6400, np.float32)


@pytest.fixture(scope="module")
def base():
    return Transcriber.from_pretrained("openai/whisper-base", device="cpu", dtype="float32")


def wer(said, written):
    return (score := Score.of(said, written)).errors / score.words


def joined(parts):
    return np.concatenate([piece for part in parts for piece in (part, PAUSE)])


def sentences(speech, shortest, longest):
    pairs = ((audio_of(path), text) for path, text in zip(*clips(speech / "librispeech"), strict=True))
    return [(audio, text) for audio, text in pairs if shortest <= len(audio) / 16_000 <= longest]


def test_each_language_of_a_file_is_written_as_it_would_be_alone(speech, base):
    folder = speech / "formats/audio"
    texts = {row[0]: row[1] for row in csv.reader((folder / "metadata.csv").read_text().splitlines())}
    names = {"en": "fleurs-en-001.ogg", "es": "mls-es-13697_11991_000000.opus", "de": "fleurs-de-001.ogg"}
    audio = {code: audio_of(folder / name) for code, name in names.items()}
    alone = {code: wer(texts[names[code]], base(each)) for code, each in audio.items()}
    orders = [*itertools.permutations(names), ("en", "de"), ("es", "en")]
    for order, result in zip(
        orders, base.transcribe([np.concatenate([audio[x] for x in each]) for each in orders]), strict=True
    ):
        runs = [
            (code, " ".join(x.text for x in run))
            for code, run in itertools.groupby(result.segments, lambda x: x.language)
        ]
        rates = {code: wer(texts[names[code]], text) for code, text in runs if code in names}
        print(order, rates, "alone:", alone)
        assert tuple(code for code, _ in runs) == order
        assert all(rates[code] <= alone[code] + 0.05 for code in order)


def test_one_language_does_not_flicker(speech, base):
    whole = np.concatenate(list(map(audio_of, clips(speech / "librispeech")[0])))
    for result in base.transcribe([whole, speech / "long/columbia.ogg"]):
        assert {segment.language for segment in result.segments} == {"en"} and not result.warnings


def test_a_sentence_is_written_as_often_as_it_is_said(speech, base):
    *repeated, (last, last_text) = sentences(speech, 2.4, 4.2)[:4]
    for (audio, _), times in itertools.product(repeated, range(2, 7)):
        once, written = base(audio), base(joined([audio] * times + [last]))
        errors = [Score.of(" ".join([once] * count + [last_text]), written).errors for count in range(8)]
        assert np.argmin(errors) == times, (times, written)


@pytest.mark.parametrize("hint", ["prompt", "hotwords"])
def test_a_hint_from_the_audio_loses_no_sentence(speech, base, hint):
    pool, draw, lost = sentences(speech, 2.4, 6.5), np.random.default_rng(0), []
    alone = base([audio for audio, _ in pool], language="en")
    for number in range(20):
        chosen = draw.choice(len(pool), 4, replace=False)
        text = alone[chosen[number % 2 * number // 2 % 4]]
        options = {"prompt": text} if hint == "prompt" else {"hotwords": sorted(text.split(), key=len)[-4:]}
        written = set(Score.of("", base(joined(pool[index][0] for index in chosen), **options)).hypothesis.split())
        for index in chosen:  # One that the model mishears alone may come out better among others.
            forms = [set(Score.of("", text).hypothesis.split()) for text in (alone[index], pool[index][1])]
            lost += [(number, alone[index])] * all(len(words & written) < len(words) / 2 for words in forms)
    assert not lost


def test_the_first_word_is_not_timed_in_the_music_before_it(speech, base):
    talk = audio_of(speech / "long/columbia.ogg")[: 20 * 16_000]
    plain, after_music = base.transcribe(
        [talk, np.concatenate([audio_of(speech / "music/vibe-ace.ogg")[:160_000], talk])], word_timestamps=True
    )
    assert after_music.words[0].word == "My" and after_music.words[0].start == pytest.approx(
        10 + plain.words[0].start, abs=0.3
    )


def test_nothing_is_written_for_noise_and_music(speech, base):
    paths = sorted([*(speech / "noise").iterdir(), *(speech / "music").iterdir()])
    assert base(paths) == base(paths, timestamps=True) == [""] * 6


def test_subtitles_have_no_orphans_and_can_be_read(speech, tmp_path):
    options = {"device": "cpu", "dtype": "float32"}
    transcribe("openai/whisper-base", speech / "long/columbia.ogg", tmp_path / "a.srt", **options)
    transcribe("openai/whisper-base", speech / "long/columbia.ogg", tmp_path / "a.txt", timestamps=True, **options)
    blocks = [block.splitlines()[1:] for block in (tmp_path / "a.srt").read_text().split("\n\n")]
    times = [[60 * int(x[3:5]) + float(x[6:].replace(",", ".")) for x in block[0].split(" --> ")] for block in blocks]
    texts = [" ".join(block[1:]) for block in blocks]
    assert " ".join(texts).split() == (tmp_path / "a.txt").read_text().split()
    for before, text, (start, end) in zip([".", *texts], texts, times, strict=False):
        assert len(text.split()) > 2 or (before[-1] in ".?!" and text[-1] in ".?!"), text
        assert len(text) / (end - start) <= 20, text


def test_a_call_on_two_channels_is_as_right_as_each_channel(speech, base):
    paths, texts = clips(speech / "librispeech")
    sides = [[(audio_of(paths[n]), texts[n]) for n in range(first, first + 4)] for first in (10, 30)]
    stereo, now = np.zeros((120 * 16_000, 2), np.float32), 0
    for number, (audio, _) in enumerate(itertools.chain(*zip(*sides, strict=True))):
        stereo[now : now + len(audio), number % 2] = audio
        now += len(audio) - 16_000
    result = base.transcribe(stereo, speakers="channels")
    assert [x.start for x in result.segments] == sorted(x.start for x in result.segments)
    assert "".join(who for who, _ in itertools.groupby(x.speaker for x in result.segments)) == "AB" * 4
    for channel, side in enumerate(sides):
        said, own = " ".join(text for _, text in side), (x.word for x in result.words if x.speaker == "AB"[channel])
        print(rates := (wer(said, " ".join(own)), wer(said, base(stereo, channel=channel))))
        assert rates[0] <= rates[1] + 0.01
    assert "--speakers channels" in base.transcribe(stereo[: 25 * 16_000]).warnings[0]
