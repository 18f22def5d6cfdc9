"""Timing steps without their warm-up."""

import time

from ...backends import Backend


class Stopwatch:
    """Steps per second, from the end of step `skipped` on."""

    def __init__(self, backend: Backend, skipped: int) -> None:
        self.backend, self.steps = backend, -skipped
        self.started = self.last_event = time.perf_counter()

    def count_step(self) -> None:
        self.steps += 1
        if self.steps == 0:
            self.backend.synchronize()
        self.last_event = time.perf_counter()
        if self.steps <= 0:
            self.started = self.last_event

    def forget_time_since_last_event(self) -> None:
        now = time.perf_counter()
        self.started, self.last_event = self.started + now - self.last_event, now

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def correct(self, metrics: dict[str, float], prefix: str) -> None:
        """Rewrite Trainer's rates, which cover the whole run. Its runtime stays."""
        elapsed, runtime = self.elapsed(), metrics[f"{prefix}_runtime"]
        total_steps = metrics.get(f"{prefix}_steps_per_second", 0) * runtime
        if self.steps > 0 and total_steps > 0:
            for name in (f"{prefix}_samples_per_second", f"{prefix}_steps_per_second"):
                metrics[name] = round(metrics[name] * (self.steps / elapsed) / (total_steps / runtime), 3)
