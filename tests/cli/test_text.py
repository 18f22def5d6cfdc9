"""The tokenizer is the truth, and language belongs to the row."""

import json
import shutil
import string
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from transformers import AutoTokenizer, GenerationConfig, Wav2Vec2CTCTokenizer

import optimum_gaudi
from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.data.text.vocabulary import LabelEncoder
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.execution.decoding import Slot
from optimum_gaudi.inference.pipelines.ctc import decoding
from optimum_gaudi.inference.pipelines.ctc.stitching import Frames
from optimum_gaudi.inference.pipelines.whisper.pipeline import _WhisperStream
from optimum_gaudi.inference.transcript import Segment, Transcript
from optimum_gaudi.jobs.cues import cues
from optimum_gaudi.jobs.formats import render
from optimum_gaudi.recipes.recipe import Recipe

from ..helpers import TOKENS, finetune, finetune_command, tones, write_checkpoint
from ..whisper import END, FIRST_TIMESTAMP, IDS, script, write_whisper

SPECIAL = TOKENS[:5]
TURKISH = "I\u015f\u0131k \u0130stanbul", "\u0131\u015f\u0131k istanbul"


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


def corpus_of(folder, *rows, seconds=0.9):
    """Rows of a text, a language and a split."""
    folder.mkdir()
    for index in range(len(rows)):
        samples = 0.99 ** (index // 4) * tones("abcd"[index % 4] + " ")
        soundfile.write(folder / f"{index}.wav", np.resize(samples, round(16_000 * seconds)), 16_000)
    lines = "".join(f"{index}.wav,{','.join(row)}\n" for index, row in enumerate(rows))
    (folder / "metadata.csv").write_text(f"file_name,text,language,split\n{lines}", encoding="utf-8")
    return folder


@pytest.fixture
def labels(monkeypatch):
    """Those that training gets, and then those of evaluation."""
    found, dataset = [], Recipe.dataset
    monkeypatch.setattr(Recipe, "dataset", lambda *args: found.extend(map(list, args[2])) or dataset(*args))
    return found


def trained_tokens(model, tmp_path, labels, text, language="", **flags):
    finetune(model, corpus_of(tmp_path / "data", (text, language, "train")), tmp_path / "out", max_steps=1, **flags)
    return AutoTokenizer.from_pretrained(tmp_path / "out").convert_ids_to_tokens(labels[0])


@pytest.mark.parametrize("letters", [string.ascii_lowercase, string.ascii_uppercase])
def test_do_lower_case_does_not_turn_labels_into_unknowns(tmp_path, labels, letters):
    model = write_checkpoint(tmp_path / "model", [*SPECIAL, *letters])
    Wav2Vec2CTCTokenizer(str(model / "vocab.json"), do_lower_case=True).save_pretrained(model)
    assert trained_tokens(model, tmp_path, labels, "Ab c") == [*letters[:2], "|", letters[2]]


def test_a_text_that_spells_the_blank_never_gets_it(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(write_checkpoint(tmp_path, [*SPECIAL, *string.ascii_lowercase]))
    assert tokenizer.pad_token_id not in LabelEncoder(tokenizer).encode("a <pad> b")


def test_a_typed_bar_is_one_break(checkpoint, tmp_path, labels, monkeypatch):
    assert "".join(trained_tokens(checkpoint, tmp_path, labels, "राम | घर |", vocabulary="build")) == "राम|घर"
    monkeypatch.setattr(decoding.GreedyDecoder, "__call__", lambda *_: Transcript("राम घर", 1.0))
    assert optimum_gaudi.evaluate(tmp_path / "out", tmp_path / "data")["wer"] == 0


@pytest.mark.parametrize("language", ["tr", "tr-TR", "az"])
def test_casing_follows_the_rows_language(checkpoint, tmp_path, labels, monkeypatch, language):
    tokens = trained_tokens(checkpoint, tmp_path, labels, TURKISH[0], language, vocabulary="build")
    assert "".join(tokens) == TURKISH[1].replace(" ", "|")
    monkeypatch.setattr(decoding.GreedyDecoder, "__call__", lambda *_: Transcript(TURKISH[1], 1.0))
    assert optimum_gaudi.evaluate(tmp_path / "out", tmp_path / "data")["wer"] == 0


def test_no_loose_dot_enters_a_vocabulary_without_a_language(checkpoint, tmp_path, labels):
    assert "".join(trained_tokens(checkpoint, tmp_path, labels, "\u0130z It", vocabulary="build")) == "iz|it"


@pytest.mark.parametrize("text", ["sh iy hh ae", "sh b d iy", "h# ax-h | sh"])
def test_phonemes_get_the_labels_that_stock_gives_them(tmp_path, labels, monkeypatch, text):
    model = write_checkpoint(tmp_path / "model", [*SPECIAL, "sh", "iy", "hh", "ae", "b", "d", "h#", "ax-h"])
    assert trained_tokens(model, tmp_path, labels, text) == AutoTokenizer.from_pretrained(model).tokenize(text)
    heard = AutoTokenizer.from_pretrained(model).decode(labels[0], group_tokens=False)
    monkeypatch.setattr(decoding.GreedyDecoder, "__call__", lambda *_: Transcript(heard, 1.0))
    assert optimum_gaudi.evaluate(model, tmp_path / "data")["wer"] == 0


@pytest.mark.parametrize("text", ["我有3个iPhone手机", "你好 世界", "ราคา 30 บาท ok", "これはAI です"])
def test_a_cue_has_exactly_the_transcripts_spaces(tmp_path, text):
    tokenizer = AutoTokenizer.from_pretrained(write_checkpoint(tmp_path, [*SPECIAL, *sorted(set(text) - {" "})]))
    ids = np.array([id for token in tokenizer(text).input_ids for id in (token, 0)])
    timed = decoding.GreedyDecoder(tokenizer, 0.02)(Frames(ids, np.ones(len(ids))), 1.0)
    for transcript in (timed, Transcript(text, 1.0, segments=(Segment(text, 0, 1),))):
        assert render("srt", Utterance("a", "a"), None, transcript).splitlines()[2] == transcript.text == text


def test_a_long_unspaced_segment_loses_and_gains_nothing():
    text = "我有3个iPhone手机\uff0c" * 20
    found = cues(Transcript(text, 30.0, segments=(Segment(text, 0, 30),)))
    assert "".join(line for cue in found for line in cue.lines) == text
    assert all(len(cue.lines) <= 2 and cue.end - cue.start <= 7 for cue in found)


@pytest.fixture
def prompted(monkeypatch):
    """The language token of each row that is decoded."""
    found, settle, make = [], Slot.with_language, _WhisperStream.__init__
    monkeypatch.setattr(Slot, "with_language", lambda slot, prompt, *_: found.append(prompt[1]) or settle(slot, prompt))
    monkeypatch.setattr(_WhisperStream, "__init__", lambda *a: make(*a) or found.append(a[0]._prompts.tokens[1]))
    return found


def test_whisper_trains_and_decodes_each_row_in_its_own_language(whisper, tmp_path, labels, prompted, capsys, caplog):
    rows = [("a", language, split) for split in ("train", "test") for language in ("de", "Chinese", "zh-CN")]
    data, expected = corpus_of(tmp_path / "data", *rows), [IDS["de"], IDS["zh"], IDS["zh"]]
    finetune(whisper, data, tmp_path / "out", max_steps=1)
    assert [each[0] for each in labels] == expected * 2 and sorted(prompted) == sorted(expected)
    assert getattr(GenerationConfig.from_pretrained(tmp_path / "out"), "language", None) is None

    def languages(*flags):
        capsys.readouterr()
        assert main(["transcribe", str(data), f"--model={whisper}", "--format=jsonl", "--split=test", *flags]) == 0
        return [json.loads(line)["language"] for line in capsys.readouterr().out.splitlines()]

    assert languages() == ["de", "zh", "zh"]
    assert languages("--language=de") == ["de"] * 3 and "also for those in Chinese, zh-CN" in caplog.text


def test_a_row_without_a_language_among_several_is_refused(whisper, tmp_path, capsys):
    data = corpus_of(tmp_path / "data", *(("a", language, "train") for language in ("de", "zh", "")))
    assert main(finetune_command(whisper, data, tmp_path / "out")) == 2
    assert "several languages, but 2 and" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["missing", "another model's"])
def test_whispers_ids_come_from_its_tokenizer(whisper, tmp_path, labels, prompted, fault):
    model = shutil.copytree(whisper, tmp_path / "model")
    settings = json.loads((model / "generation_config.json").read_text())
    (model / "generation_config.json").unlink()
    if fault != "missing":
        shifted = {"lang_to_id": {name: id + 1 for name, id in settings["lang_to_id"].items()}}
        (model / "generation_config.json").write_text(json.dumps(settings | shifted))
    assert Transcriber.from_pretrained(model, language="de").transcribe(tones("ab")).language == "de"
    assert Transcriber.from_pretrained(model).transcribe(tones("ab")).language in ("en", "zh", "de")
    data = corpus_of(tmp_path / "data", ("a", "", "train"))
    finetune(model, data, tmp_path / "out", max_steps=1, language="de", timestamp_share=0)
    assert (prompted[0], labels[0][:3]) == (IDS["de"], [IDS["de"], IDS["transcribe"], IDS["notimestamps"]])
    assert GenerationConfig.from_pretrained(tmp_path / "out").lang_to_id == settings["lang_to_id"]


@pytest.mark.parametrize("vad", [False, True])
@pytest.mark.parametrize("writes_timestamps", [False, True])
def test_text_beyond_the_decoders_positions_is_decoded(tmp_path, monkeypatch, writes_timestamps, vad):
    """The decoder is an oracle that hears a letter in each tenth of a second, and has room for 36 tokens."""
    model = write_whisper(tmp_path, seconds=10)
    transcriber = Transcriber.from_pretrained(model, language="de", vad=vad)
    text = (string.ascii_lowercase * 4)[:90]
    audio = np.repeat([(ord(letter) - 96) / 100 for letter in text], 1600)

    def write(row, request):
        tokens, timestamps = [], request.timestamps
        heard = [(at, round(row[at + 800] * 100)) for at in range(0, len(row) - 800, 1600)]
        for count, (at, letter) in enumerate(heard):
            if timestamps and writes_timestamps and count and count % 10 == 0:
                tokens += [FIRST_TIMESTAMP + at // 320] * 2
            tokens += transcriber.tokenizer.encode(chr(96 + letter), add_special_tokens=False)
        return [FIRST_TIMESTAMP] * timestamps + tokens

    script(monkeypatch, write)
    transcript = transcriber.transcribe(audio)
    assert transcript.text.replace(" ", "") == text
    assert all(first.end <= second.start for first, second in pairwise(transcript.segments))


def test_a_decoder_that_never_ends_is_warned_about(whisper, caplog):
    transcriber = Transcriber.from_pretrained(whisper)
    transcriber.model.generation_config.suppress_tokens.append(END)
    transcriber(tones("ab"))
    assert "no room left" in caplog.text
