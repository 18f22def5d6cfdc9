"""OpenAI's client against a server process. The oracle for each text is the `transcribe` command."""

import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import soundfile
from openai.types import Model
from openai.types.audio import (
    Transcription,
    TranscriptionDiarized,
    TranscriptionTextDeltaEvent,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
    Translation,
    TranslationVerbose,
)
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from optimum_gaudi.cli import main
from optimum_gaudi.cli.parser import overridden
from optimum_gaudi.inference.pipelines.ctc.pipeline import _is_same
from optimum_gaudi.models.whisper.prompts import code_of

from .servers import ROUTE, noise


@pytest.fixture
def command(checkpoint, tiny_whisper, tmp_path, capsys):
    def run(kind, audio, *flags):
        (tmp_path / "a.wav").write_bytes(audio)
        model = [checkpoint, "--window_seconds", 4] if kind == "ctc" else [tiny_whisper, "--temperature", 0, 0.5]
        words = ["transcribe", tmp_path / "a.wav", "--device", "cpu", "--dtype", "float32", "--model", *model]
        assert main(overridden(list(map(str, words)), list(map(str, flags)))) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("seconds", [1.5, pytest.param(11, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["ctc", "whisper"])
def test_every_format_has_the_commands_text(kind, seconds, command, request):
    server, audio = request.getfixturevalue(kind), noise(seconds)
    row = json.loads(command(kind, audio, "--format", "jsonl", "--word_timestamps"))
    text = json.loads(command(kind, audio, "--format", "jsonl"))["text"]
    assert len(text) > 5
    plain = Transcription.model_validate_json(server.raw(audio).text, strict=True)
    assert (plain.text, plain.usage.seconds) == (text, -(-seconds // 1))
    for format, name in (("text", "txt"), ("srt", "srt"), ("vtt", "vtt")):
        assert server.transcribe(audio, response_format=format) == command(kind, audio, "--format", name)

    def verbose(**fields):
        body = server.raw(audio, response_format="verbose_json", **fields).text
        return TranscriptionVerbose.model_validate_json(body, strict=True)

    segments = verbose()
    assert (segments.text, segments.duration, segments.words) == (text, seconds, None)
    assert "".join("".join(each.text for each in segments.segments).split()) == "".join(text.split())
    assert all(0 <= each.start <= each.end <= seconds for each in segments.segments)
    words = verbose(timestamp_granularities=["word"])
    assert words.segments is None and words.text == row["text"]
    assert [(w.start, w.end) for w in words.words] == [(round(w["start"], 3), round(w["end"], 3)) for w in row["words"]]
    both = verbose(timestamp_granularities=["word", "segment"])
    assert both.words == words.words and both.segments

    *deltas, done = server.transcribe(audio, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == text
    *deltas, done, end, _ = server.post(audio, stream="true").text.split("\n\n")
    assert all(TranscriptionTextDeltaEvent.model_validate_json(each[6:], strict=True).delta for each in deltas)
    assert TranscriptionTextDoneEvent.model_validate_json(done[6:], strict=True) and end == "data: [DONE]"

    body = json.dumps({"audio": base64.b64encode(audio).decode()})
    assert server.http.post("/v1/asr", content=body).json() == {"asr_result": text} | plain.model_extra


@pytest.mark.parametrize("kind", ["ctc", "whisper"])
def test_a_long_upload_streams_in_pieces(kind, request):
    *deltas, done = request.getfixturevalue(kind).transcribe(noise(40 if kind == "whisper" else 200), stream=True)
    assert len(deltas) > 2 and "".join(each.delta for each in deltas) == done.text


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({"language": "zh"}, ["--language", "zh"]),
        pytest.param({"language": "German"}, ["--language", "de"], marks=pytest.mark.slow),
        pytest.param({"prompt": "Hm, so"}, ["--prompt", "Hm, so"], marks=pytest.mark.slow),
        ({"keywords": ["Ab", "C d"]}, ["--hotwords", "Ab", "C d"]),
        ({"temperature": 0.9}, ["--temperature", 0.9]),
    ],
    ids=str,
)
def test_a_field_is_the_flag_and_leaves_the_next_request_alone(whisper, command, fields, flags):
    def text(*flags):
        return json.loads(command("whisper", audio, "--format", "jsonl", *flags))["text"]

    audio = noise(1.5)
    assert whisper.transcribe(audio, **fields).text == text(*flags)
    assert whisper.transcribe(audio, temperature=0).text == text()
    assert text(*flags) != text() or "language" in fields


def test_the_language_is_detected_among_the_candidates(whisper):
    audio, names = noise(1), {"en": "english", "zh": "chinese", "de": "german"}
    free = whisper.transcribe(audio).languages[0].code
    assert whisper.transcribe(audio, response_format="verbose_json").language == names[free]
    assert whisper.transcribe(audio, languages=list(names)).languages[0].code == free
    others = sorted(names.keys() - {free})
    assert whisper.transcribe(audio, languages=others).languages[0].code in others


def test_translations(whisper, command):
    audio, create = noise(1.5), whisper.openai.audio.translations.with_raw_response.create
    text = json.loads(command("whisper", audio, "--task", "translate", "--format", "jsonl"))["text"]
    assert text != whisper.transcribe(audio).text
    assert Translation.model_validate_json(create(file=audio, model="m").text, strict=True).text == text
    body = create(file=audio, model="m", response_format="verbose_json").text
    verbose = TranslationVerbose.model_validate_json(body, strict=True)
    assert (verbose.text, verbose.language) == (text, "english") and verbose.segments


def test_a_ctc_model_ignores_temperature_and_language_and_has_neutral_figures(ctc):
    audio = noise(2)
    result = ctc.transcribe(audio, temperature=0.7, language="fr", response_format="verbose_json")
    assert result.text == ctc.transcribe(audio).text
    assert result.language == "unknown" and len(result.warnings) == 2
    assert "takes no temperature" in result.warnings[0] and "takes no language" in result.warnings[1]
    first = result.segments[0]
    assert (first.temperature, first.avg_logprob, first.compression_ratio, first.no_speech_prob) == (0, 0, 1, 0)


def test_a_ctc_models_keywords_are_its_hotwords_for_one_request(ctc, command):
    def text(*flags):
        return json.loads(command("ctc", audio, "--format", "jsonl", *flags))["text"]

    audio = noise(6)
    assert ctc.transcribe(audio, keywords=["the", "a b"]).text == text("--hotwords", "the", "a b") != text()
    assert ctc.transcribe(audio).text == text()
    partly = ctc.transcribe(audio, keywords=["the", "R2", "a b"])
    assert partly.text == text("--hotwords", "the", "a b") and "cannot spell 'R2'" in partly.warnings[0]


def test_a_ctc_model_answers_despite_a_prompt_and_says_that_it_was_not_used(ctc):
    plain, prompted = ctc.transcribe(noise(2)), ctc.post(noise(2), prompt="Dear", response_format="text")
    assert prompted.text.strip() == plain.text and "takes no prompt" in prompted.headers["x-audio-warnings"]
    assert "warnings" not in plain.model_extra


def test_of_a_long_prompt_the_end_counts(whisper, command, tiny_whisper):
    """The tiny model has a token for each byte."""
    most = json.loads((tiny_whisper / "config.json").read_text())["max_target_positions"] // 2 - 1
    audio, end = noise(1.5), ("Hm,so" * most)[: most - 1]
    expected = json.loads(command("whisper", audio, "--format", "jsonl", "--prompt", end))["text"]
    result = whisper.transcribe(audio, prompt="a b " * 5000 + end)
    assert result.text == expected != whisper.transcribe(audio).text and "start was left out" in result.warnings[0]


def test_a_candidate_language_that_whisper_lacks_is_passed_over(whisper):
    result = whisper.transcribe(noise(1), languages=["tlh", "de"])
    assert result.languages[0].code == "de" and "'tlh'" in result.warnings[0]


def test_iso_codes_find_whispers_own():
    config = SimpleNamespace(lang_to_id={f"<|{code}|>": id for id, code in enumerate(LANGUAGES)})
    assert [code_of(each, config) for each in ("jv", "jv-ID", "nb_NO", "fil", "de")] == ["jw", "jw", "no", "tl", "de"]
    assert _is_same("jv", "jav")


def test_opeas_route_passes_over_the_other_fields_of_its_applications(ctc):
    fields = {"audio": base64.b64encode(noise(2)).decode(), "video": "AAAA", "text": None}
    result = ctc.http.post("/v1/asr", json=fields).json()
    assert result["asr_result"] == ctc.transcribe(noise(2)).text and result["warnings"][0].endswith("use 'video'.")


def test_an_mms_adapter_knows_its_language_by_any_name():
    assert all(_is_same(*pair) for pair in [("de", "deu"), ("German", "deu"), ("zh", "cmn-script_simplified")])
    assert not any(_is_same(*pair) for pair in [("en", "deu"), ("nl", "afr"), ("?", "deu")])


def test_models(ctc, checkpoint):
    (model,) = ctc.http.get("/v1/models").json()["data"]
    assert Model.model_validate(model, strict=True).id == checkpoint.name
    assert ctc.openai.models.retrieve("openai/whisper-small").id == "openai/whisper-small"


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("ctc", {"route": "/v1/audio/translations"}, "cannot translate"),
        ("ctc", {"response_format": "diarized_json"}, "has one channel"),
        ("ctc", {"response_format": "xml"}, "cannot be 'xml'"),
        ("ctc", {"include[]": "logprobs"}, "no log probabilities"),
        ("ctc", {"seed": "1"}, "'seed' is not one"),
        ("ctc", {"temperature": "nan"}, "from 0 to 1"),
        ("ctc", {"stream": "true", "response_format": "srt"}, "plain text"),
        ("ctc", {"timestamp_granularities[]": "word"}, "verbose_json"),
        ("ctc", {"language": ["de", "en"]}, "several values"),
        ("ctc", {"chunking_strategy[threshold]": "0.2"}, "takes no settings"),
        ("whisper", {"language": "klingon"}, "klingon"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_a_400_that_says_so(kind, fields, cause, request):
    response = request.getfixturevalue(kind).post(noise(1), **fields)
    error = response.json()["error"]
    assert response.status_code == 400 and cause in error["message"]
    assert set(error) == {"message", "type", "param", "code"} and error["type"] == "invalid_request_error"


def test_malformed_requests_are_4xx_in_openais_shape(ctc):
    multipart = {"content-type": "multipart/form-data; boundary=x"}
    responses = [
        ctc.http.post(ROUTE, data={"file": "a.wav"}),
        ctc.http.post(ROUTE, json={"file": "a.wav"}),
        ctc.http.post(ROUTE, content=b"--y\r\nnothing", headers=multipart),
        ctc.http.post(ROUTE, content=b"--x\r\n\r\n\r\n--x--", headers=multipart),
        ctc.http.post(ROUTE, content=b"a", headers={"content-type": "multipart/form-data"}),
        *(ctc.http.post("/v1/asr", content=body) for body in (b"", b"[]", b'{"audio": 1}', b'{"audio": "!"}', b"\xff")),
        ctc.http.post("/v1/asr", json={"audio": base64.b64encode(noise(1)).decode(), "language": 3}),
        ctc.http.get(ROUTE),
        ctc.http.get("/v1/chat"),
    ]
    assert [each.status_code for each in responses] == [400] * 11 + [405, 404]
    assert all(each.json()["error"]["message"] for each in responses)
    with pytest.raises(openai.BadRequestError) as caught:
        ctc.transcribe(b"no audio" * 100, stream=True)
    assert caught.value.request_id and caught.value.param == "file"


def test_a_repaired_upload_says_so(ctc):
    response = ctc.post(noise(3)[:50_000])
    assert response.json()["text"] and response.json()["warnings"] == json.loads(response.headers["x-audio-warnings"])


@pytest.mark.parametrize("kind", ["ctc", pytest.param("whisper", marks=pytest.mark.slow)])
def test_diarized_json_has_a_speaker_for_each_channel(kind, command, request):
    channels = [soundfile.read(io.BytesIO(noise(1.5, seed)))[0] for seed in (0, 5)]
    soundfile.write(file := io.BytesIO(), np.stack(channels, 1), 16_000, format="WAV")
    server, row = (
        request.getfixturevalue(kind),
        json.loads(command(kind, file.getvalue(), "--format=jsonl", "--speakers=channels")),
    )
    body = server.raw(file.getvalue(), response_format="diarized_json", chunking_strategy="auto").text
    result = TranscriptionDiarized.model_validate_json(body, strict=True)
    assert [(x.speaker, x.text) for x in result.segments] == [(x["speaker"], x["text"]) for x in row["segments"]]
    *segments, done = server.transcribe(file.getvalue(), response_format="diarized_json", stream=True)
    assert {each.speaker for each in segments} == {"A", "B"} and done.text == result.text == row["text"]
