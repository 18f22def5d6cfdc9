"""A server on the card, in this process so that the card can be watched. The clients have threads."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from simulated_gaudi.card import watch
from simulated_gaudi.settings import is_lazy

from optimum_gaudi import Transcriber
from optimum_gaudi.server.service import Service
from optimum_gaudi.server.settings import Settings

from ...server.live import heard, live, pause, voice, write_wordy_checkpoint
from ...server.servers import Client, noise, until
from ...transducers import needs_transducers, write_transducer
from ...whisper import write_whisper

GRAPH = "capture" if is_lazy() else "dynamo_graph"
MINUTE = noise(60)


def served(model, work, batch_size=8, **options):
    """`work(client, engine)` runs once the server is warm. Returns what the card saw meanwhile."""
    service = Service(Settings("model", port=0))
    transcriber = Transcriber.from_pretrained(model, device="hpu", dtype="float32", batch_size=batch_size, **options)

    def use():
        try:
            client = Client(service.url)
            until(lambda: client.health() == 200, 600)
            compilations = client.metric("compilations_total")
            with watch() as events:
                work(client, service.routes.engine)
            assert 0 < compilations == client.metric("compilations_total")
            return events
        finally:
            service.stop()

    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(use)
        service.run(lambda: transcriber._pipeline)
    return outcome.result()


@contextmanager
def stepped(batcher):
    """Each step waits for a release, as if the card were slow. The list gets what each was offered."""
    step, permits, steps = batcher.step, threading.Semaphore(0), []

    def held(offers):
        permits.acquire()
        step(offers)
        steps.append(offers)

    batcher.step = held
    try:
        yield permits, steps
    finally:
        del batcher.step
        permits.release(2)


@pytest.mark.parametrize("kind", ["ctc", "whisper"])
def test_200_requests_of_any_kind_capture_nothing_and_fill_their_batches(kind, checkpoint, tmp_path):
    draw, requests = random.Random(0), []
    for seed in range(200):
        fields = draw.choice([{"response_format": name} for name in ("json", "text", "srt", "vtt", "verbose_json")])
        fields = draw.choice([fields, fields, {"stream": "true"}]) | {"temperature": draw.choice([0, 0, 0.4])}
        if fields.get("response_format") == "verbose_json" and seed % 2:
            fields["timestamp_granularities[]"] = "word"
        if kind == "whisper":
            fields |= draw.choice([{}, {"prompt": "ab"[: 1 + seed % 2]}, {"keywords[]": "c"}, {"language": "de"}])
        requests.append((noise(draw.uniform(0.05, 1.3 if kind == "whisper" else 3), seed), fields))
    options = {"window_seconds": 2} if kind == "ctc" else {"temperature": [0, 0.5]}
    model = (
        checkpoint if kind == "ctc" else write_whisper(tmp_path, untimed=False, max_target_positions=20, init_std=0.3)
    )

    def work(client, engine):
        with ThreadPoolExecutor(32) as clients:
            responses = list(clients.map(lambda each: client.post(each[0], **each[1]), requests))
        assert {each.status_code for each in responses} == {200}
        print(kind, "fill", client.metric("batch_fill"))
        assert client.metric("batch_fill") >= 0.7
        host = Transcriber.from_pretrained(model, device="cpu", dtype="float32", **options)
        plain = [n for n, (_, fields) in enumerate(requests) if fields == {"response_format": "json", "temperature": 0}]
        assert plain and [responses[n].json()["text"] for n in plain] == host([requests[n][0] for n in plain])

    events = served(model, work, **options)
    assert (events[GRAPH], events["recipe"], events["uncaptured"], events["fallback"]) == (0, 0, 0, 0)


def test_an_hour_holds_up_no_short_request_and_stops_when_its_client_leaves(checkpoint):
    hour = MINUTE[:4] + b"\xff" * 4 + MINUTE[8:40] + b"\xff" * 4 + MINUTE[44:] * 60

    def work(client, engine):
        with ThreadPoolExecutor(1) as clients, stepped(engine.batcher) as (permits, steps):
            long = client.begin(hour)
            permits.release(3)
            until(lambda: len(steps) == 3 and len(steps[0][0].request.chunks) >= 8)
            short = clients.submit(client.post, noise(1))
            until(lambda: any(request.is_read for request in engine.scheduler.requests))
            permits.release(2)  # The batch that is under way, and the next.
            assert short.result(10).json()["text"] and len(steps) <= 5
            long.close()
            until(lambda: steps[0][0].request.outcome)
            permits.release(50)
            until(lambda: not engine.scheduler.requests)
            assert len(steps) <= 6 and client.metric("requests_total", status="499") == 1

    assert served(checkpoint, work, window_seconds=1)[GRAPH] == 0


@pytest.mark.parametrize("kind", ["ctc", "whisper", pytest.param("transducer", marks=needs_transducers)])
def test_64_live_sessions_capture_nothing_and_each_gets_its_own_text(kind, tmp_path):
    writers = {"ctc": write_wordy_checkpoint, "transducer": write_transducer}
    model = writers.get(kind, partial(write_whisper, untimed=False, max_target_positions=32, init_std=0.3))(tmp_path)
    options = {"temperature": 0} if kind == "whisper" else {"window_seconds": 3}
    longest, results = 0.4 if kind == "whisper" else 1.8, []

    def talk(client, seed):
        draw = random.Random(seed)
        told = draw.choice([{}, {"keywords": ["dab"]}, {"keywords": ["cc", "abd"]}])
        told |= draw.choice([{}, {"prompt": "ab"}, {"language": "de"}]) if kind == "whisper" else {}
        turns, commits = [voice(draw.uniform(0.2, longest), [seed, n]) for n in range(draw.randint(1, 2))], seed % 2
        detection = None if commits else {"type": "server_vad", "prefix_padding_ms": 100, "silence_duration_ms": 200}
        with live(client, transcription=told, turn_detection=detection) as session:
            for turn in turns:
                session.send(turn if commits else turn + pause(0.5), [draw.randint(960, 4800)])
                commits and session.commit()
            texts, whole = session.texts(300), heard(b"".join(turn + pause(0.5) for turn in turns))
            audio = list(map(heard, turns)) if commits else [whole[a * 16 : b * 16] for a, b in session.spans()]
            results.append((texts, audio, {name.replace("keywords", "hotwords"): told[name] for name in told}))
            assert len(texts) == len(turns)

    def work(client, engine):
        with ThreadPoolExecutor(64) as clients:
            list(clients.map(partial(talk, client), range(64)))
        print(kind, "fill", client.metric("batch_fill"), "drafts", client.metric("drafts_total"))

    events = served(model, work, **options)
    assert (events[GRAPH], events["recipe"], events["uncaptured"], events["fallback"]) == (0, 0, 0, 0)
    host = Transcriber.from_pretrained(model, device="cpu", dtype="float32", **options)
    assert [texts for texts, *_ in results] == [host(audio, **told) for _, audio, told in results]
    assert len({text for texts, *_ in results for text in texts}) > (8 if kind == "whisper" else 32)
