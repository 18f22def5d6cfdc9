"""A live session through OpenAI's own client. Every event is validated with its models."""

import base64
import threading
import time
from contextlib import contextmanager, suppress
from itertools import cycle

import numpy as np
import soxr
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed

from ..helpers import TOKENS, stock_model, write_checkpoint
from .servers import until

_EVENTS = TypeAdapter(RealtimeServerEvent)


def write_wordy_checkpoint(folder):
    """Its texts have spaces."""
    model = stock_model()
    model.lm_head.bias.data[TOKENS.index("|")] += 1.5
    model.save_pretrained(write_checkpoint(folder))
    return folder


def pcm(samples, rate=16_000):
    return (soxr.resample(samples, rate, 24_000).clip(-1, 1) * 32767).astype("<i2").tobytes()


def heard(content):
    """What a server should make of those bytes, in one go."""
    return soxr.resample(np.frombuffer(content, "<i2").astype("f") / 2**15, 24_000, 16_000)


def voice(seconds, seed=0):
    """For `any_sound`."""
    return (np.random.default_rng(seed).normal(0, 3000, round(24_000 * seconds))).astype("<i2").tobytes()


def pause(seconds):
    return bytes(2 * round(24_000 * seconds))


class Session:
    def __init__(self, connection):
        self.connection, self.events, self.failure = connection, [], None
        self.closed = None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        try:
            while True:
                self.events.append(_EVENTS.validate_json(self.connection.recv_bytes()))
        except ConnectionClosed as closed:
            self.closed = closed.rcvd.code if closed.rcvd else 1006
        except Exception as error:
            self.failure = error

    def of(self, kind):
        assert self.failure is None, self.failure
        return [event for event in self.events if event.type.rpartition(".")[2] == kind]

    def wait(self, kind, count=1, seconds=60):
        until(lambda: len(self.of(kind)) >= count, seconds)
        return self.of(kind)[count - 1]

    def update(self, **fields):
        count = len(self.of("updated")) + len(self.of("error"))
        self.connection.session.update(session={"type": "transcription", "audio": {"input": fields}})
        until(lambda: len(self.of("updated")) + len(self.of("error")) > count)
        return next(event for event in reversed(self.events) if event.type in ("session.updated", "error"))

    def send(self, content, sizes=(4800,), pace=None):
        """In frames of those sizes in turn. With a `pace` in bytes a second, each once it has been spoken."""
        started, sent, sizes = time.perf_counter(), 0, cycle(sizes)
        while sent < len(content):
            frame = content[sent : (sent := sent + next(sizes))]
            time.sleep(max(started + sent / pace - time.perf_counter(), 0) if pace else 0)
            self.connection.input_audio_buffer.append(audio=base64.b64encode(frame).decode())

    def commit(self):
        self.connection.input_audio_buffer.commit()

    def texts(self, seconds=60):
        """Those of all turns that have ended, once they are there. It clears the rest."""
        count = len(self.of("cleared"))
        self.connection.input_audio_buffer.clear()
        self.wait("cleared", count + 1, seconds)
        until(lambda: len(self.of("completed")) + len(self.of("failed")) == len(self.of("committed")), seconds)
        return [event.transcript for event in self.of("completed")]

    def spans(self):
        ends = {event.item_id: event.audio_end_ms for event in self.of("speech_stopped")}
        return [(x.audio_start_ms, ends[x.item_id]) for x in self.of("speech_started") if x.item_id in ends]

    def deltas(self):
        """Joined, for each turn. No turn's come before the last one has been completed."""
        texts, turn = [""], None
        for event in (each for each in self.events if "audio_transcription" in each.type):
            assert turn in (None, event.item_id)
            texts[-1] += getattr(event, "delta", "")
            turn = event.item_id if event.type.endswith("delta") else texts.append("")
        return texts[:-1]


@contextmanager
def live(client, model="gpt-4o-transcribe", **fields):
    options = {"extra_query": {"intent": "transcription"}, "websocket_connection_options": {"ping_interval": None}}
    with client.openai.realtime.connect(model=model, **options) as connection:
        (session := Session(connection)).wait("created")
        if fields:
            assert session.update(**fields).type == "session.updated"
        yield session
        with suppress(ConnectionClosed):
            connection.close()
