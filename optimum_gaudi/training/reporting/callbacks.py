"""Rates without the warm-up, and profiler traces."""

from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ...backends import Backend
from ...log import logger
from .stopwatch import Stopwatch


class ThroughputCallback(TrainerCallback):
    """Leaves warm-up, and on request logging, evaluation and saving, out of the reported rates."""

    def __init__(self, backend: Backend, skipped_steps: int, steps_only: bool) -> None:
        self.backend, self.skipped_steps, self.steps_only = backend, skipped_steps, steps_only
        self._training: Stopwatch | None = None
        self._evaluation: Stopwatch | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._training = Stopwatch(self.backend, self.skipped_steps)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._training:
            self._training.count_step()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        if self._training and self.steps_only:
            self._training.forget_time_since_last_event()

    on_evaluate = on_save = on_log

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if self.skipped_steps:
            self._evaluation = self._evaluation or Stopwatch(self.backend, self.skipped_steps)
            self._evaluation.count_step()

    def on_predict(self, *args: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        self.correct(metrics)

    def correct(self, metrics: dict[str, float]) -> None:
        """If `metrics` close a training run or an evaluation, correct their rates in place."""
        prefix = next((name.removesuffix("_runtime") for name in metrics if name.endswith("_runtime")), None)
        if prefix is not None and self._evaluation:
            self._evaluation.correct(metrics, prefix)
            self._evaluation = None
        elif prefix == "train" and self._training:
            self._training.correct(metrics, prefix)
            self._training = None


class _Trace:
    """One profiler trace of `steps` steps, after `skipped` others."""

    def __init__(self, backend: Backend, args: Any, phase: str, skipped: int, steps: int) -> None:
        self.backend, self.args, self.folder = backend, args, Path(args.output_dir, "hpu_profile", phase)
        self.first, self.end, self.done = skipped, skipped + steps, 0
        self.profiler: Any = None

    def before_step(self) -> None:
        if self.first == self.done < self.end and self.profiler is None:
            self.backend.synchronize()
            # Looked up now: the Gaudi bridge replaces both classes when it loads.
            kinds = dict.fromkeys(["CPU", self.backend.device.type.upper()])
            self.profiler = torch.profiler.profile(
                activities=[getattr(torch.profiler.ProfilerActivity, kind) for kind in kinds],
                on_trace_ready=self.backend.monitor.trace_writer(self.folder),
                record_shapes=self.args.profiling_record_shapes,
                with_stack=self.args.profiling_with_stack,
            )
            self.profiler.start()

    def after_step(self) -> None:
        self.done += 1
        if self.done == self.end:
            self.finish()

    def finish(self) -> None:
        if self.profiler is not None:
            self.backend.synchronize()
            self.profiler.stop()
            logger.info("Wrote a profiler trace to %s.", self.folder)
        elif self.first < self.end and self.done <= self.first:
            logger.warning("No trace in %s: the run ended within the profiler's warm-up steps.", self.folder)
        self.profiler, self.end = None, 0


class ProfilerCallback(TrainerCallback):
    """Traces some steps of training, and of the first evaluation outside that trace."""

    def __init__(self, backend: Backend, args: Any) -> None:
        self.training = _Trace(backend, args, "train", args.profiling_warmup_steps, args.profiling_steps)
        self.evaluation = _Trace(backend, args, "eval", args.profiling_warmup_steps_eval, args.profiling_steps_eval)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.training.before_step()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.training.after_step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.training.finish()

    def before_prediction_step(self) -> None:
        if self.training.profiler is None:  # Profilers do not nest.
            self.evaluation.before_step()

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if self.training.profiler is None:
            self.evaluation.after_step()

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.training.profiler is None:
            self.evaluation.finish()

    on_predict = on_evaluate
