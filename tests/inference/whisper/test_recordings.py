"""Pauses, fallback and word times, with a decoder whose every token is known."""

import json
import re
import tracemalloc
from itertools import chain, count, repeat

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.execution.decoding import Slot
from optimum_gaudi.inference.segmenters.speech import SpeechSegmenter
from optimum_gaudi.jobs.cues import cues

from ...whisper import END, FIRST_TIMESTAMP, IDS, script, write_whisper
from . import oracle
from .oracle import RATE, spoken, words_in

MEETING = (12, "abcdef", 0.5, "gh", 20, "i", 3, "jklmnopqrstuvwxyz" * 2, 1.8, "abc", 9)
SAID = " ".join("".join(part for part in MEETING if isinstance(part, str)))


def load(whisper, **options):
    return Transcriber.from_pretrained(whisper, device="cpu", dtype="float32", **{"language": "en"} | options)


def speech_chunks(blocks, *settings):
    return chain.from_iterable(map(SpeechSegmenter(*settings).feed, chain(blocks, [None])))


@given(
    st.lists(st.sampled_from(["a", "bcd", "efghijklmnop", 0.3, 1.7, 2.5, 11]), min_size=1, max_size=9), st.booleans()
)
def test_chunks_fit_the_window_and_hold_every_word_whole_and_at_its_time(parts, joins):
    audio, starts = spoken(*parts)
    found = []
    for chunk in speech_chunks(np.array_split(audio, 7), 5 * RATE, len(audio) <= 5 * RATE, joins):
        samples = chunk.samples
        assert len(samples) <= 5 * RATE and words_in(samples) and (joins or not chunk.has_long_pause)
        found += [(chunk.in_clip(round(start * RATE)) / RATE, end - start) for _, start, end in words_in(samples)]
    assert np.allclose(np.reshape(found, (-1, 2)), np.reshape([(start, 0.4) for start in starts], (-1, 2)))


def test_memory_does_not_grow_with_speech_or_with_silence():
    def peak(minutes):
        speech, silence = spoken("abcdefgh", 1)[0], np.zeros(5 * RATE, np.float32)
        blocks = (each.copy() for each in chain(repeat(speech, 6 * minutes), repeat(silence, 6 * minutes)))
        tracemalloc.start()
        assert sum(1 for _ in speech_chunks(blocks, 30 * RATE, False, True)) >= minutes
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(20) < 1.2 * peak(4)


@pytest.mark.parametrize("mode", ["segments", "words", "no alignment heads"])
def test_no_cue_spans_a_long_pause_and_the_skipped_time_is_told(whisper, monkeypatch, mode):
    transcriber, (audio, starts) = load(whisper, word_timestamps=mode == "words"), spoken(*MEETING)
    if mode == "no alignment heads":
        transcriber.model.generation_config.alignment_heads = None
        transcriber = Transcriber(
            transcriber.model, transcriber.feature_extractor, transcriber.tokenizer, language="en"
        )
    seen = oracle.install(monkeypatch, transcriber.tokenizer)
    result = transcriber.transcribe(audio)
    assert result.text == SAID and result.duration == len(audio) / RATE
    assert result.skipped == pytest.approx(12 + 20 + 3 + 9 - 6 * 0.4, abs=0.5)
    assert result.skipped == pytest.approx(result.duration - sum(len(each) for _, each in seen) / RATE)
    times = iter(starts)
    for cue in cues(result):
        own = [next(times) for _ in " ".join(cue.lines).split()]
        assert cue.start == pytest.approx(own[0], abs=0.15) and np.diff(own).max(initial=0) < 1.5
        assert own[-1] + 0.3 < cue.end < own[-1] + 1.1
    assert [word.word for word in result.words] == (SAID.split() if mode == "words" else [])
    for word, start in zip(result.words, starts, strict=False):
        assert word[1:] == pytest.approx((start, start + 0.4, 0.75), abs=0.09)


def test_a_short_clip_is_heard_whole_unless_most_of_it_is_silent(whisper, monkeypatch):
    transcriber, detected = load(whisper, language=None), []
    seen = oracle.install(monkeypatch, transcriber.tokenizer)
    monkeypatch.setattr(
        Slot, "detect", lambda slot, _, spans: detected.append(slot.audio) or torch.zeros(1 + len(spans), 300)
    )
    clips = [spoken(1, "ab", 3, "c", 2)[0], spoken(8, "d")[0], np.zeros(RATE), np.zeros(40 * RATE), np.zeros(0)]
    results = transcriber.transcribe(clips)
    assert [(each.text, round(each.skipped)) for each in results] == [
        ("a b c", 0),
        ("d", 8),
        ("", 1),
        ("", 40),
        ("", 0),
    ]
    assert np.array_equal(seen[0][1], clips[0]) and not seen[0][0].timestamps
    assert len(detected) == 2 and words_in(detected[1])[0][1] < 0.5


def test_speech_after_the_last_timestamp_is_heard_again_from_the_pause_before_it(whisper, monkeypatch):
    transcriber = load(whisper)

    def stops_late_after_a_segment(tokens, request):
        return [*tokens[:9], tokens[10] + 0.2] if len(tokens) > 10 else tokens

    seen = oracle.install(monkeypatch, transcriber.tokenizer, edit=stops_late_after_a_segment)
    assert transcriber(spoken("abcd", 0.5, "efgh", 12)[0]) == "a b c d e f g h" and len(seen) == 2


@pytest.mark.parametrize(
    ("replies", "temperature", "kept"),
    [
        (["good"], None, 0),
        (["repeats", "unsure", "good"], None, 2),
        (["repeats", "very unsure", "unsure", "very unsure"], [0, 0.3, 0.6, 0.9], 2),
        (["silent"], None, None),
        (["sure, though silent"], None, 0),
        (["silent"], 0, 0),
        (["repeats"], [0.7], 0),
    ],
)
def test_a_window_that_fails_is_tried_again_hotter(whisper, monkeypatch, replies, temperature, kept):
    transcriber, requests = load(whisper, temperature=temperature), []
    kinds = {
        "unsure": {"avg_logprob": -1.1},
        "very unsure": {"avg_logprob": -2.0},
        "silent": {"avg_logprob": -1.1, "no_speech_prob": 0.7},
        "sure, though silent": {"no_speech_prob": 0.7},
    }

    def write(audio, request):
        reply = replies[len(requests)]
        text = str(len(requests)) * (60 if reply == "repeats" else 1)
        requests.append(request)
        return transcriber.tokenizer.encode(text, add_special_tokens=False), kinds.get(reply, {})

    script(monkeypatch, write)
    result = transcriber.transcribe(spoken("ab")[0])
    assert len({request.seed for request in requests}) == len(replies)
    expected = [0, 0.2, 0.4] if temperature is None else np.ravel(temperature).tolist()
    assert [request.temperature for request in requests] == expected[: len(replies)]
    assert (result.text[:1], result.skipped) == (("", 1) if kept is None else (str(kept), 0))
    for segment in result.segments:
        assert (segment.temperature, segment.compression_ratio > 2.4) == (expected[kept], replies[kept] == "repeats")
        assert segment.avg_logprob == kinds.get(replies[kept], {}).get("avg_logprob", -0.1)
        assert tuple(segment) == (result.text, 0, 1)


def test_the_command_gives_every_window_the_prompt_and_reports_what_it_skipped(whisper, monkeypatch, tmp_path, caplog):
    tokenizer = load(whisper).tokenizer
    seen = oracle.install(monkeypatch, tokenizer)
    soundfile.write(tmp_path / "meeting.wav", spoken(*MEETING)[0], RATE)
    soundfile.write(tmp_path / "empty room.wav", np.zeros(RATE), RATE)
    command = [
        "transcribe",
        *map(str, sorted(tmp_path.iterdir())),
        f"--model={whisper}",
        f"--output={tmp_path}/o.jsonl",
    ]
    command += ["--word_timestamps", "--prompt", "Hi <|en|>\n", "--hotwords", "Ab c, D", "D", "--temperature", "0,0.5"]
    assert main(command) == 0
    assert len(seen) > 2 and {request.context[0] for request, _ in seen} == {IDS["startofprev"]}
    assert {tokenizer.decode(request.context[1:], skip_special_tokens=True) for request, _ in seen} == {
        " Ab c, D. Hi <|en|>"
    }
    silent, row = map(json.loads, (tmp_path / "o.jsonl").read_text().splitlines())
    assert (silent["text"], silent["skipped"], row["text"]) == ("", 1, SAID)
    assert set(row["words"][0]) == {"word", "start", "end", "confidence"}
    assert {"avg_logprob", "compression_ratio", "no_speech_prob", "temperature"} < set(row["segments"][0])
    assert f"{row['skipped'] + 1:.1f} s of" in caplog.text and "No speech was found in empty room" in caplog.text
    assert main(command) == 0 and main([*command, "--beam_size=2"]) == main([*command, "--no_vad"]) == 2


@pytest.mark.parametrize("vad", [True, False])
def test_a_file_that_breaks_midway_harms_no_neighbour(whisper, monkeypatch, tmp_path, capsys, vad):
    oracle.install(monkeypatch, load(whisper).tokenizer)
    broken = np.append(spoken("abcdefgh" * 20)[0], np.nan)
    for name, audio in (("a", spoken("ab", 20, "c")[0]), ("b", broken), ("c", spoken("d")[0])):
        soundfile.write(tmp_path / f"{name}.wav", audio, RATE, "FLOAT")
    assert main(["transcribe", str(tmp_path), f"--model={whisper}", *["--no_vad"] * (not vad)]) == 1
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == ["a b c", "d"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", "-1"], "a number from 0 to 2"),
        (["--temperature", "nan"], "a number from 0 to 2"),
        (["--temperature", "0,2"], "ambiguous"),
        (["--temperature", "0", "a.wav"], "Name the inputs before this flag"),
        (["--beam_size=0"], "a whole number from 1"),
        (["--beam_size=33"], "from 1 to 32"),
        (["--beam_size=3", "--temperature=0.5"], "only at temperature 0"),
        (["--prompt", "word " * 100_000], "more than the 59 tokens"),
        *(([flag], "does not apply to a CTC model") for flag in ("--no_vad", "--temperature=0", "--prompt=a")),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_option_gets_one_line(whisper, checkpoint, corpus, capsys, flags, message):
    model = checkpoint if "CTC" in message else whisper
    assert main(["transcribe", str(corpus / "clip00.wav"), f"--model={model}", *flags]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("heads", [None, [[7, 0]]])
def test_word_times_need_heads_that_fit_the_model(whisper, heads):
    loaded = load(whisper)
    loaded.model.generation_config.alignment_heads = heads
    with pytest.raises(ValueError, match="alignment_heads"):
        Transcriber(loaded.model, loaded.feature_extractor, loaded.tokenizer, word_timestamps=True)


def detect_by_letters(monkeypatch):
    """The letters up to m are English, and the later ones German. z could be anything."""

    def detect(slot, start, spans=()):
        scores = torch.zeros(1 + len(spans), 300)
        for row, (first, end) in zip(scores, [(0, 10**6), *spans], strict=True):
            for letter, *_ in words_in(slot.audio[320 * first : 320 * end]):
                row[IDS["en" if letter <= "m" else "zh" if letter == "z" else "de"]] += 0.1 if letter == "z" else 1
        return scores

    monkeypatch.setattr(Slot, "detect", detect)


@pytest.mark.parametrize(
    ("parts", "options", "expected"),
    [
        (("abcde", 0.4, "nopqr"), {}, "eeeeeddddd"),
        (("nopqr", 6, "abcdefgh", 0.4, "stuvw", 6, "ij"), {}, "dddddeeeeeeeeddddddd"),
        (("abcde", 0.4, "n", 0.4, "fghi"), {}, "e" * 10),
        (("zzzzz", 0.4, "nopqr", 6, "zzzzzzzz"), {}, "d" * 18),
        (("abcde", 0.4, "nopqr"), {"language": "zh"}, "z" * 10),
    ],
    ids=str,
)
def test_each_stretch_gets_its_language_unless_it_is_short_or_doubtful(whisper, monkeypatch, parts, options, expected):
    transcriber = load(whisper, **{"language": None} | options)
    seen = oracle.install(monkeypatch, transcriber.tokenizer)
    detect_by_letters(monkeypatch)
    result = transcriber.transcribe(spoken(*parts)[0])
    assert result.text.split() == [letter for part in parts if isinstance(part, str) for letter in part]
    assert "".join(each.language[0] * len(each.text.split()) for each in result.segments) == expected
    assert {request.prompt[1] for request, _ in seen} == {IDS[each.language] for each in result.segments}


@pytest.mark.parametrize("heads", [True, False])
@pytest.mark.parametrize(("parts", "hint"), [(("abcd", 0.4) * 3 + ("ef",), None), (("abcd", 0.4, "efgh"), "a b c d")])
def test_speech_that_the_text_leaves_out_is_decoded_again(whisper, monkeypatch, heads, parts, hint):
    """This model passes over what it has written already, or has been given."""
    transcriber = load(whisper, prompt=hint)
    transcriber._pipeline.can_align, tokenizer = heads, transcriber.tokenizer

    def kept(audio, context):
        found = {}
        for word in words_in(audio):
            if word[0] not in tokenizer.decode(context[1:]):
                found.setdefault(word[0], word)
        return list(found.values())

    def write(audio, request):
        written.append(words := kept(audio, request.context))
        texts = [(start, *tokenizer.encode(f" {x}", add_special_tokens=False), end) for x, start, end in words]
        return [token for each in texts for token in (each if request.timestamps else each[1:-1])]

    def align(slot, prompt, text, frames, confidences):
        affinity = -torch.ones(len(text) + 1, frames)
        for index, (_, start, end) in enumerate(written[-1]):
            affinity[2 * index : 2 * index + 2, round(50 * start) : round(50 * end)] = 1
        return torch.ones(len(text)), affinity

    written = []
    script(monkeypatch, write)
    monkeypatch.setattr(Slot, "align", align)
    assert transcriber(spoken(*parts)[0]).split() == [x for part in parts if isinstance(part, str) for x in part]


def test_speech_in_which_whisper_finds_none_is_named(whisper, monkeypatch):
    transcriber = load(whisper)
    script(monkeypatch, lambda audio, request: ([70], {"avg_logprob": -2, "no_speech_prob": 0.9}))
    result = transcriber.transcribe(spoken(7, "abcd", 6)[0])
    assert not result.text and re.match(r"From [67]\.\d to [89]\.\d s, Clip 0 sounds like speech", result.warnings[0])


@pytest.mark.parametrize("options", [{}, {"timestamps": True, "word_timestamps": True}], ids=str)
def test_a_token_above_the_timestamps_is_a_word(tmp_path, options):
    """The model is made to write it wherever text may stand, until its third."""
    loaded = load(write_whisper(tmp_path, untimed=False))
    model, tokenizer, steps = loaded.model, loaded.tokenizer, count()
    tokenizer.add_tokens([f"<|{number / 50:.2f}|>" for number in range(51)] + ["Gaudi"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    added = tokenizer.convert_tokens_to_ids("Gaudi")
    assert added == FIRST_TIMESTAMP + 51

    def prefer(layer, inputs, logits):
        liked = [added, FIRST_TIMESTAMP] if next(steps) < 6 else [END, FIRST_TIMESTAMP + 50][:: -1 if options else 1]
        return (
            torch.zeros_like(logits)
            .index_fill(-1, torch.tensor(liked[1]), 50)
            .index_fill(-1, torch.tensor(liked[0]), 99)
        )

    model.proj_out.register_forward_hook(prefer)
    transcriber = Transcriber(model, loaded.feature_extractor, tokenizer, language="en", temperature=0, **options)
    result = transcriber.transcribe(spoken("ab")[0])
    assert result.text == "Gaudi" * 3 and [word.word for word in result.words] == [result.text] * bool(options)


def test_a_file_is_no_hotword_but_its_lines_are(whisper, monkeypatch, tmp_path):
    (names := tmp_path / "names.txt").write_text("Ab c\r\n\r\nD\r\n", "utf-16")
    seen = oracle.install(monkeypatch, (transcriber := load(whisper)).tokenizer)
    with pytest.raises(ValueError, match="--hotwords_file"):
        transcriber(spoken("a")[0], hotwords=str(names))
    transcriber(spoken("a")[0], hotwords="E", hotwords_file=names)
    assert transcriber.tokenizer.decode(seen[0][0].context[1:]) == " E, Ab c, D."
