"""A real server process on loopback, and clients for it."""

import io
import os
import socket
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx2
import numpy as np
import openai
import soundfile
from prometheus_client.parser import text_string_to_metric_families

from optimum_gaudi.cli import main
from optimum_gaudi.inference.segmenters import vad

from ..helpers import any_sound
from ..processes import free_port, start_process

ROUTE = "/v1/audio/transcriptions"


def noise(seconds, seed=0, format="WAV"):
    """As a file's bytes. A random model hears something else in each."""
    draw, count = np.random.default_rng(seed), round(seconds * 16_000)
    samples = draw.normal(0, draw.uniform(0.01, 0.1), count) + 0.3 * np.sin(draw.uniform(0.05, 2) * np.arange(count))
    soundfile.write(file := io.BytesIO(), samples, 16_000, format=format)
    return file.getvalue()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)
    return result


class Client:
    def __init__(self, url, key="unused"):
        self.url, self.http = url, httpx2.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    def health(self):
        with suppress(httpx2.TransportError):
            return self.http.get("/health").status_code

    def transcribe(self, audio, **fields):
        return self.openai.audio.transcriptions.create(file=audio, model="whisper-1", **fields)

    def raw(self, audio, **fields):
        return self.openai.audio.transcriptions.with_raw_response.create(file=audio, model="gpt-transcribe", **fields)

    def post(self, audio, route=ROUTE, **fields):
        return self.http.post(route, files={"file": ("a.wav", audio)}, data=fields)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        names = (name, f"optimum_gaudi_{name}")
        return sum(s.value for f in families for s in f.samples if s.name in names and s.labels == labels)

    def begin(self, audio, unsent=0, **fields):
        """A socket that has sent a request, but for its last `unsent` bytes."""
        request = self.http.build_request("POST", ROUTE, files={"file": ("a.wav", audio)}, data=fields)
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        content = f"POST {ROUTE} HTTP/1.1\r\n{head}\r\n".encode() + request.read()
        connection = socket.create_connection((request.url.host, request.url.port), timeout=60)
        connection.sendall(content[: len(content) - unsent])
        return connection


@contextmanager
def serving(model, folder, *flags, before=None, key="unused", waits=True, **environment):
    """The client has the `process`, its `log` and its folder of `temporary` files. `before` runs in that process."""
    port = free_port()
    client = Client(f"http://127.0.0.1:{port}", key)
    client.log, client.temporary = folder / "log", folder / "temporary"
    client.temporary.mkdir()
    words = ["serve", "--model", model, "--port", port, "--device", "cpu", "--dtype", "float32", *flags]
    client.process = start_process(_serve, list(map(str, words)), folder, before, **environment)
    try:
        until(lambda: client.health() in ((200,) if waits else (200, 503)) or not client.process.is_alive())
        assert client.process.is_alive(), client.log.read_text()
        yield client
    finally:
        client.process.kill()
        client.process.join()


def _serve(words, folder, before):
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)
    tempfile.tempdir = str(folder / "temporary")
    if not os.environ.get("REAL_VOICES"):
        vad.silero = lambda: any_sound
    if before:
        before(folder)
    sys.exit(main(words))
