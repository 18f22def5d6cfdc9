"""`/v1/realtime` on a real server with a tiny model, for which any sound is a voice."""

import io
import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from optimum_gaudi import Transcriber

from ..transducers import needs_transducers, write_transducer
from ..whisper import write_whisper
from .live import heard, live, pause, voice, write_wordy_checkpoint
from .servers import noise, serving, until

TALK = pause(1) + voice(1.3, 1) + pause(0.3) + voice(0.5, 2) + pause(0.9) + voice(2.1, 3) + pause(0.7)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_wordy_checkpoint(tmp_path_factory.mktemp("wordy"))


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    with serving(checkpoint, tmp_path_factory.mktemp("live")) as client:
        yield client


@pytest.fixture(scope="module")
def transcriber(checkpoint):
    return Transcriber.from_pretrained(checkpoint, dtype="float32")


def texts_of(transcriber, content, spans, **options):
    return transcriber([heard(content)[start * 16 : end * 16] for start, end in spans], **options)


def socket(server, **options):
    return connect(server.url.replace("http", "ws") + "/v1/realtime", proxy=None, **options)


def refusal(server, **options):
    with pytest.raises(InvalidStatus) as caught:
        socket(server, **options)
    return caught.value.response.status_code, json.loads(caught.value.response.body)["error"]["message"]


def test_turns_end_at_pauses_and_have_transcribes_text_whatever_the_frames(server, transcriber):
    results = []
    for sizes in ([960], [4800], [961, 4799, 3], [len(TALK)]):
        with live(server) as session:
            session.send(TALK, sizes)
            results.append((session.texts(), session.spans()))
            assert [each.split() for each in session.deltas()] != [[], []]
    texts, spans = results[0]
    assert results == [(texts_of(transcriber, TALK, spans), spans)] * 4 and all(texts)
    assert np.abs(np.array(spans) - [(700, 3600), (3700, 6600)]).max() < 3 * 32
    first, second = session.of("committed")
    own = [x.type.rpartition(".")[2] for x in session.events if getattr(x, "item_id", None) == first.item_id]
    assert own == ["speech_started", "speech_stopped", "committed", "delta", "completed"]
    assert second.previous_item_id == first.item_id == session.of("added")[0].item.id
    assert session.of("completed")[0].usage.seconds == pytest.approx((spans[0][1] - spans[0][0]) / 1000)


def test_the_three_settings_of_voice_detection(server):
    with live(
        server, turn_detection={"type": "server_vad", "prefix_padding_ms": 0, "silence_duration_ms": 200}
    ) as session:
        session.send(TALK)
        assert len(session.texts()) == 3
        assert np.abs(np.array(session.spans()) - [(1000, 2500), (2600, 3300), (4000, 6300)]).max() < 3 * 32
        shown = session.update(turn_detection={"type": "server_vad", "threshold": 0}).session.audio.input.turn_detection
        session.send(pause(1))
        session.commit()
        assert (shown.threshold, shown.silence_duration_ms, len(session.texts()), len(session.spans())) == (
            0,
            200,
            4,
            4,
        )


@pytest.mark.parametrize("how", [{"turn_detection": None}, {"model": "gpt-realtime-whisper"}], ids=["null", "model"])
def test_a_client_commits_and_clears(server, transcriber, how):
    with live(server, **how) as session:
        session.send(voice(1, 9))
        assert session.texts() == []
        for content in (TALK, b"", pause(2), voice(0.5)):
            session.send(content)
            session.commit()
        assert session.texts() == [transcriber(heard(TALK)), "", "", transcriber(heard(voice(0.5)))]
        assert not session.of("error") and not session.of("speech_started")


@pytest.mark.parametrize(("format", "subtype"), [("audio/pcmu", "ULAW"), ("audio/pcma", "ALAW")])
def test_g711(server, transcriber, format, subtype):
    samples = np.random.default_rng(0).normal(0, 0.1, 16_000)
    soundfile.write(file := io.BytesIO(), samples, 8000, subtype, format="WAV")
    with live(server, format={"type": format}, turn_detection=None) as session:
        session.send(file.getvalue()[-16_000:], [160])
        session.commit()
        decoded = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0]
        assert session.texts() == [transcriber(soxr.resample(decoded, 8000, 16_000))]


def test_speech_without_a_pause_is_cut_where_it_is_quietest(server, transcriber):
    quiet = (np.frombuffer(voice(0.2), "<i2") // 50).tobytes()
    content = voice(25, 1) + quiet + voice(20, 2) + pause(0.7)
    with live(server) as session:
        session.send(content, [48_000])
        assert session.texts() == texts_of(transcriber, content, spans := session.spans())
        assert len(spans) == 2 and 25_000 <= spans[0][1] == spans[1][0] <= 25_200
    with live(server, turn_detection=None) as session:  # A client that commits waits for one transcript.
        content = voice(35, 1) + quiet + voice(20, 2)
        session.send(content, [len(content)])  # A recording in one message gets no drafts, however fast the machine.
        session.commit()
        (text,) = session.texts()
        assert session.deltas() == [text] and session.of("completed")[0].usage.seconds == 55.2
        cuts = range(35 * 16_000 // 512 * 512, round(35.2 * 16_000), 512)
        assert text in [" ".join(transcriber(np.split(heard(content), [cut]))) for cut in cuts]


def test_a_malformed_event_gets_an_error_and_the_session_goes_on(server, transcriber):
    def update(**fields):
        return {"type": "session.update", "session": {"audio": {"input": fields}}}

    wrong = [
        ("{", "text message of JSON"),
        (b"\x00\x01", "text message of JSON"),
        ("[" * 100_000, "text message of JSON"),
        ([], "text message of JSON"),
        ({"type": "response.create"}, "is no event of a transcription"),
        ({"type": "input_audio_buffer.append", "audio": "é!"}, "not base64"),
        ({"type": "input_audio_buffer.append"}, "not base64"),
        ({"type": "session.update"}, "session is wrong"),
        ({"type": "session.update", "session": {"type": "realtime"}}, "session.type is wrong"),
        (update(format={"type": "audio/pcm", "rate": 16_000}), "format.rate is wrong"),
        (update(format={"type": "audio/pcm", "rate": 8000}), "has 24000 Hz"),
        (update(format="pcm16"), "format is wrong"),
        (update(turn_detection={"threshold": 7}), "threshold is wrong"),
        (update(transcription={"keywords": "a"}), "keywords is wrong"),
        (update(transcription={"keywords": [f"a{n}" for n in range(10_001)]}), "Give up to 10,000"),
    ]
    with live(server) as session:
        for number, (event, message) in enumerate(wrong, 1):
            is_event = isinstance(event, dict)
            session.connection._connection.send(json.dumps(event | {"event_id": "mine"}) if is_event else event or "[]")
            error = session.wait("error", number).error
            assert message in error.message and error.event_id == ("mine" if is_event else None)
        session.send(TALK)
        assert session.texts() == texts_of(transcriber, TALK, session.spans()) != []


def test_what_only_tunes_openais_service_is_accepted_and_keywords_are_used(server, transcriber):
    told = {"model": "gpt-transcribe", "language": "en", "prompt": "Hello", "keywords": ["abba", "ü"], "delay": "low"}
    detection = {"type": "semantic_vad", "eagerness": "high", "create_response": False}
    with live(server, transcription=told, noise_reduction={"type": "far_field"}, turn_detection=detection) as session:
        assert len(session.of("updated")[0].session.warnings) == 3
        session.send(TALK)
        assert session.texts() == texts_of(transcriber, TALK, session.spans(), hotwords=["abba", "ü"])
        assert session.update(transcription={"keywords": None}).session.audio.input.transcription.language == "en"


def test_deltas_come_while_the_person_speaks(server):
    with live(server) as session:
        session.send(voice(3), [2400], pace=4 * 48_000)
        assert session.wait("delta") and not session.of("committed")
        session.send(pause(0.7))
        assert len(session.texts()) == len(session.deltas()) == 1 and server.metric("drafts_total") > 0
    assert server.metric("turn_seconds_count") > 0 < server.metric("sessions_total")


def test_other_sites_and_names_are_refused(server):
    assert refusal(server, origin="https://other.example")[0] == 403
    with socket(server, origin=server.url) as own:
        assert json.loads(own.recv())["type"] == "session.created"


@slow
def test_the_key_and_the_limits(checkpoint, tmp_path):
    flags = "--api_key", "dummy", "--max_sessions", 2, "--max_idle_seconds", 1.5
    with serving(checkpoint, tmp_path, *flags, key="dummy") as server:
        named = {"subprotocols": ["realtime", "openai-insecure-api-key.dummy"]}
        assert refusal(server)[0] == refusal(server, subprotocols=["openai-insecure-api-key.wrong"])[0] == 401
        with live(server) as idle, socket(server, origin="https://other.example", **named) as large:
            assert large.subprotocol == "realtime" and "raise --max_sessions" in refusal(server, **named)[1]
            with pytest.raises(ConnectionClosed) as closed:
                large.send("a" * (22 << 20)), large.recv(), large.recv()
            assert closed.value.rcvd is None or closed.value.rcvd.code == 1009
            assert idle.wait("error").error.code == "session_expired"
            until(lambda: idle.closed)
            assert idle.closed == 1008
        with socket(server, max_queue=1, max_size=None, **named) as deaf:
            prompt = {
                "type": "session.update",
                "session": {"audio": {"input": {"transcription": {"prompt": "a" * 99_000}}}},
            }
            for event in [prompt, *[{"type": "session.update", "session": {}}] * 300]:  # Each answer repeats it.
                deaf.send(json.dumps(event))
            time.sleep(1)
            with pytest.raises(ConnectionClosed) as closed:
                while True:
                    last = json.loads(deaf.recv())
            assert (last["error"]["code"], closed.value.rcvd.code) == ("slow_reader", 1008)
        until(lambda: server.metric("sessions_open") == 0)
    assert "dummy" not in server.log.read_text() and "Traceback" not in server.log.read_text()


def slowly(folder):
    from optimum_gaudi.inference.engine.rows import RowBatcher

    step = RowBatcher.step
    RowBatcher.step = lambda *given: (time.sleep(0.15), step(*given))[1]


@slow
def test_a_fast_client_loses_nothing_one_that_leaves_frees_its_work_and_sigterm_finishes_turns(
    checkpoint, transcriber, tmp_path
):
    content = b"".join(voice(1, n) + pause(0.7) for n in range(40))
    with serving(checkpoint, tmp_path, before=slowly) as server:
        with live(server) as session:
            session.send(content, [48_000])
            assert session.texts() == texts_of(transcriber, content, session.spans()) and len(session.spans()) == 40
        with live(server) as session:
            session.send(content[: len(content) // 4], [48_000])
        until(lambda: not sum(map(server.metric, ("sessions_open", "requests_waiting", "requests_running"))))
        assert server.metric("turn_seconds_count") < 45
        with live(server) as session, live(server) as silent:
            session.send(voice(1) + pause(0.7) + voice(2, 1))
            session.wait("speech_started", 2)
            session.update()
            server.process.terminate()
            server.process.join(30)
            until(lambda: session.closed and silent.closed)
            texts = [event.transcript for event in session.of("completed")]
            assert (
                texts == texts_of(transcriber, voice(1) + pause(0.7) + voice(2, 1), session.spans()) and len(texts) == 2
            )
            assert (session.closed, silent.closed, silent.of("committed"), server.process.exitcode) == (
                1012,
                1012,
                [],
                0,
            )


@slow
def test_a_turn_overtakes_uploads_and_a_session_outlives_the_workers(checkpoint, transcriber, tmp_path):
    with (
        serving(checkpoint, tmp_path, "--workers", 2, "--batch_size", 1, before=slowly) as server,
        live(server) as session,
    ):
        uploads = [server.begin(noise(300)) for _ in range(12)]
        until(lambda: server.metric("requests_running") == 12)
        session.send(voice(0.8))
        session.update()
        before = server.metric("batches_total")
        session.send(pause(0.7))
        session.wait("completed")
        assert server.metric("batches_total") - before < 6
        for upload in uploads:
            upload.close()
        session.send(voice(1, 5))
        for tasks in Path(f"/proc/{server.process.pid}/task").glob("*/children"):
            for pid in tasks.read_text().split():
                os.kill(int(pid), signal.SIGKILL)
        session.send(voice(1, 6) + pause(0.7))
        content = voice(0.8) + pause(0.7) + voice(1, 5) + voice(1, 6) + pause(0.7)
        assert session.texts() == texts_of(transcriber, content, session.spans())


@slow
@pytest.mark.parametrize("kind", ["whisper", pytest.param("transducer", marks=needs_transducers)])
def test_the_other_kinds_of_model(kind, tmp_path):
    model = write_whisper(tmp_path / "m", init_std=0.3) if kind == "whisper" else write_transducer(tmp_path / "m")
    told = {"language": "de", "prompt": "ab", "keywords": ["dab"]}
    own = {"language": "de", "prompt": "ab", "temperature": 0} if kind == "whisper" else {}
    content = TALK[: len(TALK) // 2] + pause(0.7) if kind == "whisper" else TALK
    with (
        serving(model, tmp_path, *["--temperature", 0] * (kind == "whisper")) as server,
        live(server, transcription=told) as session,
    ):
        session.send(content, pace=3 * 48_000)
        expected = Transcriber.from_pretrained(model, dtype="float32", hotwords="dab", **own)
        assert session.texts() == texts_of(expected, content, session.spans()) != []
        assert kind != "whisper" or session.update(transcription={"language": "klingon"}).type == "error"


@pytest.mark.long
def test_memory_stays_flat_over_ten_hours_and_a_thousand_sessions(checkpoint, tmp_path):
    minute = b"".join(voice(4 + n % 5, n) + pause(1) for n in range(10))[: 60 * 48_000]
    with serving(checkpoint, tmp_path) as server:

        def megabytes():
            children = (
                x
                for path in Path(f"/proc/{server.process.pid}/task").glob("*/children")
                for x in path.read_text().split()
            )
            statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (server.process.pid, *children))
            return sum(int(each.partition("RssAnon:")[2].split()[0]) for each in statuses) / 1024

        sizes = []
        with live(server) as session:
            for _ in range(10):
                session.send(minute * 60, [480_000])
                assert len(session.texts(600)) >= 480
                session.events.clear(), sizes.append(megabytes())
        for _ in range(5):
            for _ in range(200):
                with socket(server) as dropped:
                    dropped.send(json.dumps({"type": "input_audio_buffer.append", "audio": "AQID" * 30_000}))
                    dropped.recv(), dropped.recv(), dropped.socket.shutdown(2)
            until(lambda: server.metric("sessions_open") == 0)
            sizes.append(megabytes())
    print("MB after each hour, and after each 200 sessions:", np.round(sizes))
    assert max(sizes) < 1.05 * sizes[1]
