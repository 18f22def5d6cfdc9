"""The engine under real pipelines. The oracle is each clip alone."""

import time
from contextlib import closing

import numpy as np
import pytest
import torch

from optimum_gaudi.data.audio.waveforms import ArrayClip
from optimum_gaudi.data.hosts import host_pool
from optimum_gaudi.inference.engine.core import Engine
from optimum_gaudi.inference.engine.rows import RowBatcher
from optimum_gaudi.inference.pipelines.base import Pipeline
from optimum_gaudi.tools.benchmark import stand_in

from ..helpers import TOKENS, tones
from ..whisper import write_whisper
from .test_transcriber import load

AUDIO = np.concatenate([tones("ab cd dab ")] * 4).astype(np.float32)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"), untimed=False, max_target_positions=16, init_std=0.3)


@pytest.fixture(params=["ctc", "whisper", "whisper without voice detection"])
def transcriber(request, checkpoint, whisper):
    if request.param == "ctc":
        spaces = 99 * torch.eye(len(TOKENS))[TOKENS.index("|")]
        transcriber = load(checkpoint, window_seconds=1)
        transcriber.model.lm_head.register_forward_hook(lambda *a: a[2] + (a[1][0][..., :1] > 0.5) * spaces)
        return transcriber
    return load(whisper, temperature=0, vad=request.param == "whisper")


def online(transcriber, threads=0, workers=0):
    (pipeline := transcriber._pipeline).warm_up(None, is_online=True)
    hosts = lambda readings: host_pool(workers, [pipeline, readings], threads)  # noqa: E731
    return closing(Engine(pipeline.batcher, pipeline.runner.exclusive(), hosts, is_offline=False))


def finish(engine, request):
    while request.outcome is None:
        if not engine.step() and request.outcome is None:
            engine.wait()
    return request.outcome


@pytest.mark.parametrize(("threads", "workers"), [(0, 0), (2, 0), (0, 2)])
def test_an_online_request_gives_the_files_result_and_deltas(transcriber, threads, workers):
    expected, deltas = transcriber.transcribe(AUDIO), []
    with online(transcriber, threads, workers) as engine:
        (request := transcriber._pipeline.request(ArrayClip.from_array("a", AUDIO, 16_000))).on_delta = deltas.append
        engine.add(request)
        assert finish(engine, request).text == expected.text and request.outcome.duration == expected.duration
    assert len(deltas) > 1 and expected.text.startswith("".join(deltas))


def test_a_short_request_overtakes_a_long_one_whose_abort_frees_the_device(transcriber):
    expected, pipeline = transcriber(AUDIO[:9000]), transcriber._pipeline
    with online(transcriber) as engine:
        long, short = (
            pipeline.request(ArrayClip.from_array("a", x, 16_000)) for x in (np.tile(AUDIO, 60), AUDIO[:9000])
        )
        engine.add(long)
        engine.step()
        engine.add(short)
        assert finish(engine, short).text == expected and long.outcome is None and not long.is_read
        engine.abort(long)
        assert not engine.step() and not engine.batcher.is_busy and not engine.scheduler.requests


def test_an_urgent_request_goes_first_and_on_a_cpu_alone(transcriber):
    with online(transcriber) as engine:
        *others, urgent = (
            transcriber._pipeline.request(ArrayClip.from_array("a", AUDIO[:9000], 16_000)) for _ in range(4)
        )
        urgent.is_urgent = True
        for request in (*others, urgent):
            engine.add(request)
        assert finish(engine, urgent).text and [each.queue_seconds for each in others] == [None] * 3
        assert all(finish(engine, each).text == urgent.outcome.text for each in others)


def test_offline_batches_do_not_depend_on_how_fast_clips_are_read(checkpoint, monkeypatch):
    transcriber, draw = load(checkpoint, batch_size=3), np.random.default_rng(0)
    clips = [draw.normal(size=length) for length in draw.integers(500, 9000, 90)]
    batches, collate, blocks = [], RowBatcher._collate, ArrayClip.blocks

    def slowly(clip, rate):
        time.sleep(draw.choice([0, 0, 0.004]))
        yield from blocks(clip, rate)

    monkeypatch.setattr(RowBatcher, "_collate", lambda *a: batches.append([x.samples for x in a[1]]) or collate(*a))
    monkeypatch.setattr("optimum_gaudi.inference.pipelines.base._CPU_CORES_PER_HOST_WORKER", 0.7)
    transcriber(clips)
    monkeypatch.setattr(ArrayClip, "blocks", slowly)
    list(transcriber.transcribe_many(iter(clips)))
    assert batches[:30] == batches[30:] and {len(each) for each in batches} == {3}
    assert sum(map(sum, batches)) > 0.93 * sum(3 * max(each) for each in batches)


def beside_a_card(checkpoint, **options):
    transcriber = load(checkpoint, workers=0, **options)
    stand_in.install(device := stand_in.StandIn(), transcriber._pipeline)
    return transcriber, device


def test_a_card_has_its_next_batch_before_the_last_is_read(checkpoint, monkeypatch):
    monkeypatch.setattr(stand_in, "_TEXT", " ab cd")
    monkeypatch.setattr(Pipeline, "_host_threads", lambda _: 0)
    (transcriber, device), events = beside_a_card(checkpoint), []
    transcriber([AUDIO[:9000]] * 8)
    device.fetch_later = lambda tensors: events.append("launch") or (lambda: events.append("read") or tensors)
    transcriber([AUDIO[:9000]] * 400)
    assert events == ["launch", *["launch", "read"] * 49, "read"] and transcriber._pipeline.batcher.usage.waited == 0


def test_on_a_card_long_files_take_turns_and_its_waiting_is_counted(checkpoint, monkeypatch):
    monkeypatch.setattr(stand_in, "_TEXT", " ab cd")
    (transcriber, _), owners, take, blocks = (
        beside_a_card(checkpoint, window_seconds=1),
        [],
        RowBatcher.take,
        ArrayClip.blocks,
    )

    def noted(*args):
        rows = take(*args)
        owners.append(rows[0][0].source.name[-1])
        return rows

    monkeypatch.setattr(RowBatcher, "take", noted)
    monkeypatch.setattr(ArrayClip, "blocks", lambda *args: time.sleep(0.05) or (yield from blocks(*args)))
    transcriber([np.tile(AUDIO, 8)] * 3)
    assert "".join(owners).startswith("012012012") and transcriber._pipeline.batcher.usage.waited > 0
