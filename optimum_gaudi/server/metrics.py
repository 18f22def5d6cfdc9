"""What `/metrics` shows."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..backends.monitor import Monitor
from ..inference.engine.core import Engine
from ..inference.engine.request import Request, Usage
from ..inference.transcript import Transcript

_PREFIX = "optimum_gaudi"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry, self._usage, self._monitor, self._compilations = CollectorRegistry(), Usage(), Monitor(), 0.0
        own: dict[str, Any] = {"namespace": _PREFIX, "registry": self.registry}
        self.requests = Counter(
            "requests", "Transcription requests by status; 499 if the client left.", ["status"], **own
        )
        self.audio_seconds = Counter("audio_seconds", "Audio that was transcribed.", **own)
        self.latency = Histogram(
            "request_seconds", "From first to last byte, with status 200.", buckets=_SECONDS, **own
        )
        self.queue_seconds = Histogram("queue_seconds", "From the upload's end to the device.", buckets=_SECONDS, **own)
        self.sessions = Counter("sessions", "Live sessions that were begun.", **own)
        self.sessions_open = Gauge("sessions_open", "Those that have not ended.", **own)
        self.turn_seconds = Histogram(
            "turn_seconds",
            "From the end of a turn's speech, or its commit, to its transcript.",
            buckets=_SECONDS,
            **own,
        )
        self.drafts = Counter("drafts", "Passes over unfinished turns, for their deltas.", **own)
        self._waiting = Gauge("requests_waiting", "Uploaded, and not yet begun.", **own)
        self._running = Gauge("requests_running", "Begun, and not yet finished.", **own)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def watch(self, engine: Engine, monitor: Monitor) -> None:
        self._usage, self._monitor, scheduler = engine.batcher.usage, monitor, engine.scheduler
        self._waiting.set_function(lambda: sum(each.queue_seconds is None for each in scheduler.requests))
        self._running.set_function(lambda: sum(each.queue_seconds is not None for each in scheduler.requests))
        self.ask_the_device()

    def note(self, request: Request, transcript: Transcript) -> None:
        self.audio_seconds.inc(transcript.duration)
        if request.queue_seconds is not None:
            self.queue_seconds.observe(request.queue_seconds)

    def ask_the_device(self) -> None:
        """In the thread that owns it."""
        self._compilations = self._monitor.counters().get("graph_compilations", 0)

    def collect(self) -> Iterator[Metric]:
        counts = self._usage.counts
        for name, meaning, value in (
            ("batches", "Forward passes, or steps of a decoder.", counts.steps),
            ("batch_rows", "Their rows.", counts.slot_steps),
            ("batch_real_rows", "Those that did a request's work.", counts.busy_slot_steps),
            ("device_wait_seconds", "In which the device was idle while audio was being read.", self._usage.waited),
            ("compilations", "Graphs that the card has compiled, warm-up included.", self._compilations),
        ):
            yield CounterMetricFamily(f"{_PREFIX}_{name}", meaning, value)
        fill = counts.busy_slot_steps / max(counts.slot_steps, 1)
        yield GaugeMetricFamily(f"{_PREFIX}_batch_fill", "Real rows over all rows, since the start.", fill)
