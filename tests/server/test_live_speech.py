"""Live sessions with published models and real recordings. `pytest -s` prints the figures."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from optimum_gaudi import Transcriber
from optimum_gaudi.data.text.scoring import error_rates

from ..helpers import REAL_MODEL, ROOT, read_all
from ..inference.whisper.test_voice import audio_of
from ..processes import free_port
from ..test_real_speech import clips
from .live import live, pause, pcm
from .servers import Client, noise, serving, until

pytestmark = pytest.mark.long
MODELS = {
    "ctc": (REAL_MODEL, {}),
    "whisper": ("openai/whisper-base", {"language": "en"}),
    "tdt": ("nvidia/parakeet-tdt-0.6b-v3", {}),
}
THREADS = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
SIZES = np.random.default_rng(0).integers(480, 2401, 1000) * 2


def wer(said, texts):
    return error_rates([" ".join(said)], [" ".join(texts)])["wer"]


@pytest.fixture(scope="module", params=MODELS)
def served(request, speech, tmp_path_factory):
    name, options = MODELS[request.param]
    flags = [f"--{key}={value}" for key, value in options.items()]
    with serving(
        name, tmp_path_factory.mktemp("live"), *flags, REAL_VOICES=1, OMP_NUM_THREADS=THREADS, before=every_core
    ) as server:
        server.model = name, options
        yield server


def every_core(_):
    torch.set_num_threads(THREADS)


def test_a_stream_of_clips_scores_as_they_do_one_by_one(speech, served):
    (paths, said), (name, options) = clips(speech / "librispeech"), served.model
    # The small models lose by turns that end within a sentence, as the default of half a second makes them.
    with live(
        served, turn_detection={"type": "server_vad", "silence_duration_ms": 500 if name == MODELS["tdt"][0] else 1000}
    ) as session:
        session.send(b"".join(pcm(each) + pause(1) for each in read_all(paths)), SIZES)
        streamed = wer(said, session.texts(600))
    alone = wer(said, Transcriber.from_pretrained(name, device="cpu", dtype="float32", **options)(paths))
    print(f"{name}: WER {streamed:.2%} in {len(session.spans())} turns, and {alone:.2%} clip by clip")
    assert streamed <= alone + 0.01


def test_at_a_speakers_pace_deltas_are_nearly_as_good(speech, served):
    """How often they come depends on the processor, and `benchmarks/live.py` shows that."""
    paths, said = (each[::6] for each in clips(speech / "librispeech"))
    with live(served) as session:
        session.send(b"".join(pcm(each) + pause(1) for each in read_all(paths)), SIZES, pace=48_000)
        final, joined = wer(said, session.texts()), wer(said, session.deltas())
    print(served.model[0], f"WER {final:.2%}, of the deltas {joined:.2%}")
    assert joined <= final + 0.05 and len(session.of("delta")) > len(session.spans())


@pytest.mark.parametrize("detection", [{"type": "server_vad"}, None], ids=["detected", "committed"])
@pytest.mark.parametrize("folder", ["noise", "music"])
def test_noise_and_music_give_no_text(speech, served, detection, folder, request):
    if folder == "music" and (served.model[0] == REAL_MODEL or (detection and served.model == MODELS["tdt"])):
        request.applymarker(pytest.mark.xfail(reason="it writes what Silero takes for a voice", strict=True))
    for path in sorted((speech / folder).iterdir()):
        with live(served, turn_detection=detection) as session:
            session.send(pcm(audio_of(path)) + pause(1), [48_000])
            session.commit()
            assert not any([*session.texts(), *session.deltas()]), path


def test_single_words_on_a_muted_line_are_heard(speech, checkpoint, tmp_path):
    words = list(map(audio_of, map(Path, clips(speech / "digits")[0][::12])))
    with serving(checkpoint, tmp_path, REAL_VOICES=1) as server, live(server) as session:
        session.send(b"".join(pcm(each) + pause(1.5) for each in words), SIZES)
        print(heard := len(session.texts()), "of", len(words))
    assert 0.97 * len(words) <= heard <= len(words)


@pytest.mark.parametrize("framework", ["pipecat", "livekit"])
def test_the_voice_frameworks_own_classes_get_the_text(framework, speech, tmp_path):
    if not (python := os.environ.get("OPTIMUM_GAUDI_AGENTS")):
        pytest.skip("make test-long installs the frameworks")
    path, said = next(
        pair for pair in zip(*clips(speech / "librispeech"), strict=True) if pair[1].startswith("I REALLY")
    )
    (tmp_path / "a.pcm").write_bytes(pcm(audio_of(path)) + pause(1))
    quiet = {"DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true", "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    with serving(REAL_MODEL, tmp_path, "--api_key", "dummy", REAL_VOICES=1) as server:
        command = [python, "-I", Path(__file__).with_name("agents.py"), framework, server.url, tmp_path / "a.pcm"]
        output = subprocess.run(command, env=os.environ | quiet, stdout=subprocess.PIPE, timeout=180, check=True).stdout
    interim, final = json.loads(output.splitlines()[-1])
    print(interim, final)
    assert interim and wer([said], final) < 0.1


def test_the_documented_nginx_passes_sessions_uploads_and_the_page(checkpoint, tmp_path):
    if not shutil.which("nginx"):
        pytest.skip("needs nginx")
    (text,), port = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL), free_port()
    with serving(checkpoint, tmp_path, "--api_key", "dummy") as server:
        text = re.sub(r"127\.0\.0\.1:800\d", server.url[7:], text).replace("listen 80;", f"listen 127.0.0.1:{port};")
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {text} }}"
        )
        with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                proxy = Client(f"http://127.0.0.1:{port}", "dummy")
                until(proxy.health)
                assert "<title>" in proxy.http.get("/").text and proxy.transcribe(noise(1)).text
                assert proxy.http.get("/metrics").status_code == 404
                with live(proxy) as session:
                    session.send(pcm(np.random.default_rng(0).normal(0, 0.1, 16_000)) + pause(1))
                    assert len(session.texts()) == 1
            finally:
                nginx.terminate()


def test_the_walk_throughs_client(speech, tmp_path):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/service.md").read_text(), re.DOTALL)[-1]
    with serving("openai/whisper-base", tmp_path, REAL_VOICES=1) as server:
        command = [sys.executable, "-c", code.replace("http://127.0.0.1:8000", server.url)]
        output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=True).stdout
    assert output.endswith("Final: Remind me in three minutes.\n") and output.startswith("Remind")
