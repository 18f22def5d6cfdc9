"""Many clients, limits, and a server's start and end."""

import base64
import io
import os
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.inference.engine.rows import RowBatcher
from optimum_gaudi.inference.segmenters import vad

from ..helpers import any_sound
from .servers import ROUTE, noise, serving, until

BROKEN = [b"", b"RIFF" + bytes(200), b"plain text " * 50, noise(1)[:44], noise(1, format="FLAC")[:60], b"\xff" * 5000]


@pytest.mark.parametrize("kind", ["ctc", pytest.param("whisper", marks=pytest.mark.slow)])
def test_twelve_clients_get_their_own_texts_beside_broken_uploads(kind, checkpoint, tiny_whisper, request):
    server, options = request.getfixturevalue(kind), {"device": "cpu", "dtype": "float32"}
    options |= {"window_seconds": 4} if kind == "ctc" else {"temperature": [0, 0.5]}
    alone = Transcriber.from_pretrained(checkpoint if kind == "ctc" else tiny_whisper, **options)
    uploads = [BROKEN[n // 8] if n % 8 == 3 else noise(0.9 + n % 7 * 0.2 + 5 * (n % 13 == 0), n) for n in range(48)]
    with ThreadPoolExecutor(12) as clients:
        responses = list(clients.map(server.post, uploads))
    expected = [400 if upload in BROKEN else alone(upload) for upload in uploads]
    assert [each.json().get("text", each.status_code) for each in responses] == expected and len(set(expected)) > 30
    assert server.metric("batch_real_rows_total") > server.metric("batches_total") > 0
    assert (server.metric("requests_total", status="400"), server.metric("request_seconds_count")) == (6, 42)
    seconds = sum((len(upload) - 44) / 32_000 for upload in uploads if upload not in BROKEN)
    assert server.metric("audio_seconds_total") == pytest.approx(seconds)
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_two_thousand_requests_leave_no_memory_and_no_file_behind(checkpoint, tmp_path):
    """One upload in forty is large enough to be spooled to disk."""
    uploads = [BROKEN[n // 8] if n % 8 == 3 else noise(0.5 + n / 20 if n else 40, n) for n in range(40)]
    with serving(checkpoint, tmp_path) as server, ThreadPoolExecutor(12) as clients:
        memory, files = [], []
        for _ in range(5):
            assert {each.status_code for each in clients.map(server.post, uploads * 10)} == {200, 400}
            memory.append(server.metric("process_resident_memory_bytes") / 2**20)
            files.append(server.metric("process_open_fds"))
        print("MB after each 400 requests:", memory)
        assert memory[-1] < 1.05 * memory[1] and files[-1] <= files[0] + 12
        assert not list(server.temporary.iterdir())


def test_a_playlist_opens_no_file_and_no_address(ctc, tmp_path):
    (tmp_path / "secret.wav").write_bytes(noise(1))
    with socket.create_server(("127.0.0.1", 0)) as trap:
        for place in (tmp_path / "secret.wav", f"http://127.0.0.1:{trap.getsockname()[1]}/a.wav"):
            for content in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{place}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{place}'\n",
                f"file_name,text\n{place},a\n",
                str(place),
            ):
                for name in ("a.m3u8", "metadata.csv", str(place)):
                    assert ctc.http.post(ROUTE, files={"file": (name, content.encode())}).status_code == 400
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


def test_limits(checkpoint, tmp_path):
    with serving(checkpoint, tmp_path, "--max_upload_mb", 0.2, "--max_audio_seconds", 3, "--max_queue", 2) as server:
        with server.begin(noise(10), unsent=300_000) as early:  # It is refused by its header alone.
            assert early.recv(100).startswith(b"HTTP/1.1 413")
        chunked = server.http.post("/v1/asr", content=iter([bytes(100_000)] * 3))
        assert chunked.status_code == 413 and "--max_upload_mb" in chunked.json()["error"]["message"]
        with pytest.raises(openai.BadRequestError, match=r"4\.0 s long, and the limit is 3 s"):
            server.transcribe(noise(4))
        with ExitStack() as stack:  # They may arrive in any order, and the last is refused.
            held = [stack.enter_context(server.begin(noise(1), unsent=1)) for _ in range(3)]
            (last,) = select.select(held, [], [], 60)[0]
            assert last.recv(100).startswith(b"HTTP/1.1 429")
            with pytest.raises(openai.RateLimitError, match="--max_queue"):
                server.transcribe(noise(1))
            assert server.health() == 200
        until(lambda: server.post(noise(3)).status_code == 200)


def test_the_key_comes_from_the_environment_and_is_never_logged(checkpoint, tmp_path):
    with serving(checkpoint, tmp_path, key="s3cret", OPTIMUM_GAUDI_API_KEY="s3cret") as server:
        assert server.transcribe(noise(1)).text and server.health() == 200
        for given in ("", "Bearer", "Bearer s3cre", "Bearer s3cret1", "Basic s3cret", b"Bearer \xff"):
            response = server.http.get("/v1/models?key=s3cret", headers={"authorization": given})
            assert response.status_code == 401 and response.json()["error"]["code"] == "invalid_api_key"
        assert server.http.post("/v1/asr", json={}).status_code == 401
        assert "s3cre" not in server.log.read_text() + server.http.get("/metrics").text


def held_at(name, folder):
    """The method waits while a file of its name exists, and fails while that file has content."""
    method, flag = getattr(RowBatcher, name), folder / name

    def held(*args):
        while flag.exists():
            if "fail" in flag.read_text():
                raise RuntimeError("the device is gone")
            time.sleep(0.01)
        return method(*args)

    setattr(RowBatcher, name, held)


def hold(folder):
    held_at("warm_up", folder)
    held_at("step", folder)


def test_health_waits_for_warm_up_and_sigterm_finishes_what_was_accepted(checkpoint, tmp_path):
    (tmp_path / "warm_up").touch()
    with serving(checkpoint, tmp_path, before=hold, waits=False) as server, ThreadPoolExecutor(3) as clients:
        assert (server.health(), server.post(noise(1)).status_code) == (503, 503)
        (tmp_path / "warm_up").unlink()
        expected = until(lambda: server.post(noise(1)).json().get("text"))

        (tmp_path / "step").write_text("fail")
        assert server.post(noise(1)).status_code == 500 and "the device is gone" in server.log.read_text()

        (tmp_path / "step").write_text("")
        uploading, pending = server.begin(noise(1), unsent=2), clients.submit(server.post, noise(1))
        until(lambda: server.metric("requests_waiting") == 1)
        assert server.health() == 200
        server.process.terminate()
        until(lambda: server.health() is None)
        (tmp_path / "step").unlink()
        with uploading:
            uploading.sendall(b"\r\n")
            assert expected in uploading.makefile().read() and pending.result().json()["text"] == expected
        server.process.join(60)
        assert server.process.exitcode == 0


def test_a_second_interrupt_ends_it_at_once(checkpoint, tmp_path):
    with serving(checkpoint, tmp_path) as server, server.begin(noise(1), unsent=2):
        for _ in range(2):
            os.kill(server.process.pid, signal.SIGINT)
            until(lambda: server.health() is None)
        server.process.join(30)
        assert server.process.exitcode == 0


def test_a_server_that_cannot_start_says_why(checkpoint, capsys):
    def refusal(*flags, port=0):
        assert main(["serve", "--model", str(checkpoint), "--port", str(port), *map(str, flags)]) == 2
        return capsys.readouterr().err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in refusal(port=taken.getsockname()[1])
    assert "is empty" in refusal("--api_key", "") and "--max_queue is 0" in refusal("--max_queue", 0)
    assert "a CTC model" in refusal("--prompt", "a")


@pytest.mark.slow
def test_large_uploads_wait_on_disk_and_leave_no_memory_behind(checkpoint, tmp_path):
    junk = b"no audio" * 5_000_000
    with serving(checkpoint, tmp_path) as server, ThreadPoolExecutor(6) as clients:
        assert server.post(junk[:99]).status_code == 400 and server.post(noise(1)).status_code == 200
        before = peak_megabytes(server)
        assert {each.status_code for each in clients.map(server.post, [junk] * 12)} == {400}
        assert peak_megabytes(server) < before + 60
        body = b'{"audio": "' + base64.b64encode(junk) + b'"}'
        assert {server.http.post("/v1/asr", content=body).status_code for _ in range(6)} == {400}
        until(lambda: server.metric("process_resident_memory_bytes") / 2**20 < before + 80, 5)


def peak_megabytes(server):
    return int(Path(f"/proc/{server.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def slow_voice_detection(folder):
    """As on hours of audio. Each block that it looks at adds a byte to a file."""

    def detect(steps, state):
        with (folder / "blocks").open("a") as file:
            file.write(".")
        time.sleep(0.1 * (len(steps) > 1000))
        return any_sound(steps, state)

    vad.silero = lambda: detect


@pytest.mark.slow
def test_silent_uploads_hold_up_no_clip_and_stop_when_their_clients_leave(tiny_whisper, tmp_path):
    soundfile.write(silence := io.BytesIO(), np.zeros(3600 * 1000, np.int16), 1000, format="FLAC")
    with serving(tiny_whisper, tmp_path, "--temperature", 0, before=slow_voice_detection) as server:
        with ExitStack() as stack:
            for _ in range(6):
                stack.enter_context(server.begin(silence.getvalue()))
            until(lambda: server.metric("requests_waiting") == 6)
            assert server.post(noise(0.5)).status_code == 200 and server.metric("requests_waiting") == 6
            assert server.metric("device_wait_seconds_total") > 0
        until(lambda: server.metric("requests_total", status="499") == 6 and not server.metric("requests_waiting"))
        time.sleep(0.2)
        blocks = len((tmp_path / "blocks").read_text())
        time.sleep(0.3)
        assert len((tmp_path / "blocks").read_text()) == blocks < 6 * 3600 / 33


def deadly_audio(_):
    """A clip of 0.7 s kills the process that decodes it, and one of 0.8 s the one that has read its header."""
    blocks, span = Utterance.blocks, Utterance._span_in

    def unless(seconds, own, result):
        return os.kill(os.getpid(), signal.SIGKILL) if own == seconds else result

    Utterance.blocks = lambda clip, rate: unless(0.7, clip.duration, blocks(clip, rate))
    Utterance._span_in = lambda clip, decoder: unless(0.8, decoder.seconds, span(clip, decoder))


@pytest.mark.slow
def test_an_upload_that_kills_its_worker_fails_alone(checkpoint, tmp_path):
    with serving(checkpoint, tmp_path, before=deadly_audio) as server:
        expected = server.post(good := noise(0.5)).json()
        for seconds in (0.7, 0.8):
            reply = server.post(noise(seconds))
            assert reply.status_code == 400 and "crashed" in reply.text
            assert server.post(good).json() == expected
