"""What the Python interface promises."""

import gc
import itertools
import json
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import optimum_gaudi
from optimum_gaudi import AudioError, Segment, Transcript, Word
from optimum_gaudi.cli import main

from ..data.test_corpus import wav, write
from ..helpers import ROOT, accept_any_alignment, files_in, tones
from .ctc.frames import ARPA
from .test_engine import whisper  # noqa: F401
from .test_transcriber import load

# ruff: noqa: F811

AUDIO, OTHER = tones("ab cd dab"), tones("dc ba")
ON_CPU = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def ctc(checkpoint):
    return load(checkpoint)


def test_a_bad_clip_costs_no_other_its_result(ctc, tmp_path):
    clips = [AUDIO, b"junk", tmp_path / "gone.wav", {"text": "a"}, np.full(999, np.nan), OTHER]
    first, *errors, last = ctc.transcribe_many(clips)
    assert (first, last) == (ctc.transcribe(AUDIO), ctc.transcribe(OTHER))
    for error, name in zip(errors, ("Clip 1", "gone.wav", "Clip 3", "Clip 4"), strict=True):
        assert isinstance(error, AudioError) and name in str(error)
    with pytest.raises(AudioError, match=r"Clip 1 of the list .*transcribe_many.*gone\.wav"):
        ctc.transcribe([AUDIO, tmp_path / "gone.wav"])


@pytest.mark.parametrize("kind", ["ctc", "whisper"])
def test_an_endless_generator_is_read_lazily_beside_other_calls(kind, ctc, whisper):
    transcriber, taken = ctc if kind == "ctc" else load(whisper, temperature=0), itertools.count()
    expected, threads = transcriber([AUDIO, OTHER]), threading.active_count()
    results = transcriber.transcribe_many((AUDIO, OTHER)[next(taken) % 2] for _ in itertools.count())
    for number, result in zip(range(12), results, strict=False):
        assert result.text == expected[number % 2]
        assert number % 5 or transcriber(OTHER) == expected[1]
    results.close()
    assert next(taken) < 300 and threading.active_count() == threads and transcriber(AUDIO) == expected[0]


def test_a_generator_may_refill_one_array_and_may_fail(ctc):
    def clips():
        buffer = np.zeros(len(OTHER), np.float32)
        for audio in (AUDIO, OTHER):
            buffer[:] = audio[: len(buffer)]
            yield buffer
        raise OSError("the stream broke")

    texts = []
    with pytest.raises(OSError, match="the stream broke"):
        texts += (result.text for result in ctc.transcribe_many(clips()))
    assert texts == ctc([AUDIO[: len(OTHER)], OTHER]) == ctc(each for each in (AUDIO[: len(OTHER)], OTHER))


def test_what_only_a_job_does_names_the_job(ctc, tmp_path):
    for call, remedy in (
        (lambda: ctc(tmp_path), r"is a folder.*optimum_gaudi\.transcribe\("),
        (lambda: ctc(AUDIO, channel="each"), r'optimum_gaudi\.transcribe\(.*channel="each"'),
        (lambda: ctc.transcribe_many("a.wav"), "Put this one in a list"),
        (lambda: ctc(AUDIO, hotword="a"), "Write 'hotwords'"),
        (lambda: ctc(AUDIO, batch_size=2), "Pass it to from_pretrained"),
        (lambda: ctc(AUDIO, prompt="a"), "does not apply to a CTC model"),
        (lambda: optimum_gaudi.transcribe(ctc, tmp_path, None), "Pass a folder or a name"),
    ):
        with pytest.raises(ValueError, match=remedy):
            call()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ctc", {"hotwords": ["the", "a b"]}),
        ("ctc", {"window_seconds": 1}),
        ("ctc", {"lm": "lm.arpa", "lm_weight": 3}),
        ("whisper", {"language": "zh", "prompt": "a"}),
        ("whisper", {"languages": ["zh", "en"], "word_timestamps": True}),
        ("whisper", {"beam_size": 3, "vad": False}),
    ],
    ids=str,
)
def test_options_of_a_call_are_the_loaders_and_the_commands(kind, options, checkpoint, whisper, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"lm.arpa": ARPA, "a.wav": wav(np.concatenate([AUDIO, OTHER]))}))
    model, base = (checkpoint, {}) if kind == "ctc" else (whisper, {"temperature": 0})
    transcriber = load(model, **base)
    plain, chosen = transcriber.transcribe("a.wav"), transcriber.transcribe("a.wav", **options)
    assert transcriber.transcribe("a.wav") == plain != chosen == load(model, **base, **options).transcribe("a.wav")
    flags = [
        ["--no_vad"] if v is False else [f"--{k}", *(np.ravel(v) if v is not True else [])]
        for k, v in (base | options | ON_CPU).items()
    ]
    assert (
        main(list(map(str, ["transcribe", "a.wav", "--model", model, "--output", "a.jsonl", *itertools.chain(*flags)])))
        == 0
    )
    row = json.loads((tmp_path / "a.jsonl").read_text())
    assert row == {"id": "a", "audio": "a.wav"} | chosen.to_row()
    again = Transcript.from_row(row)
    assert again == chosen and list(map(vars, again.segments or ())) == list(map(vars, chosen.segments or ()))


def test_results_unpack_as_before_and_keep_their_attributes():
    segment = Segment("a", 0.0, 1.0, language="de", avg_logprob=-0.5)
    whole = Transcript("a", 2.0, (Word("a", 0.0, 1.0, 0.5),), (segment,), "de", 1.0, ("It was cut.",))
    assert (tuple(segment), tuple(whole.words[0])) == (("a", 0, 1), ("a", 0, 1, 0.5))
    for transcript in (whole, Transcript("", 0.0), Transcript("", 1.0, (), ()), Transcript("a", 1.0, language="en")):
        assert Transcript.from_row(json.loads(json.dumps(transcript.to_row()))) == transcript
    assert pickle.loads(pickle.dumps(whole)).segments[0].language == "de"


@pytest.mark.parametrize("kind", ["ctc", "int8", "whisper"])
def test_a_dropped_transcriber_frees_its_model_at_once(kind, checkpoint, whisper):
    transcriber = load(whisper if kind == "whisper" else checkpoint, dtype="int8" if kind == "int8" else "float32")
    gc.collect()  # What transformers' loading left behind.
    gc.disable()
    try:
        transcriber(AUDIO, hotwords="a")
        assert len(list(transcriber.transcribe_many([b"junk", AUDIO]))) == 2
        next(transcriber.transcribe_many([AUDIO] * 20))
        # torch itself ties a layer with a weight norm into a cycle.
        weights = [weakref.ref(each) for name, each in transcriber.model.named_parameters() if "pos_conv" not in name]
        del transcriber
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_the_jobs_are_functions(checkpoint, corpus, tmp_path, monkeypatch):
    accept_any_alignment(monkeypatch)
    for name, flags in (("transcribe", {"format": "srt"}), ("align", {"format": "ctm"})):
        words = [name, corpus, f"--model={checkpoint}", f"--output={tmp_path / name}", "--split=test"]
        assert main([*map(str, words), *(f"--{k}={v}" for k, v in (flags | ON_CPU).items())]) == 0
        for written in (5, 0):
            summary = getattr(optimum_gaudi, name)(
                checkpoint, corpus, tmp_path / "a" / name, split="test", **flags, **ON_CPU
            )
            assert all("were not found" in warning for warning in summary.pop("warnings"))
            assert summary == {"clips": 5, "written": written, "failed": [], "outdated": []}
        assert files_in(tmp_path / "a" / name) == files_in(tmp_path / name)
    (tmp_path / "two.wav").write_bytes(wav(np.stack([AUDIO, AUDIO[::-1]], 1)))
    summary = optimum_gaudi.transcribe(checkpoint, [tmp_path / "two.wav", "gone.wav"], tmp_path / "b", channel="each")
    assert sorted(files_in(tmp_path / "b")) == ["two-ch0.txt", "two-ch1.txt"] and summary["failed"][0]["id"] == "gone"


@pytest.mark.slow
def test_mypy_tells_one_clip_from_several(tmp_path):
    pytest.importorskip("mypy")
    ones, several = (
        ['"a.wav"', 'b""', "np.zeros(3)", "torch.zeros(3)", "[0.1]"],
        ['["a.wav"]', "[np.zeros(3)]", "Path().glob('*')"],
    )
    lines = ["from pathlib import Path", "import numpy as np, torch", "from typing_extensions import assert_type"]
    lines += ["from optimum_gaudi import Transcriber, Transcript", "t = Transcriber.from_pretrained('m')"]
    lines += [f"assert_type(t({x}), str); assert_type(t.transcribe({x}, language='de'), Transcript)" for x in ones]
    lines += [f"assert_type(t({x}), list[str]); assert_type(t.transcribe({x}), list[Transcript])" for x in several]
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--config-file=",
            "--ignore-missing-imports",
            "--follow-imports=silent",
            f"--cache-dir={tmp_path}",
            "-c",
            "\n".join(lines),
        ],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
