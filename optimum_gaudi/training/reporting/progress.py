"""The figures that a recipe adds to the log and the progress bar."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

from ...backends import Backend
from ...data.batching.loading import FILLER, SpeechDataset
from .stopwatch import Stopwatch

_ON_THE_BAR = {
    "loss": "loss {:.3g}",
    "audio_seconds_per_second": "{:.3g} audio s/s",
    "padding": "padding {:.0%}",
    "graphs": "{} graphs",
    "eval_wer": "WER {:.1%}",
    "eval_cer": "CER {:.1%}",
    "eval_blank_share": "blanks {:.0%}",
    "perplexity": "perplexity {:.0f}",
    "eval_accuracy": "accuracy {:.1%}",
}


class AudioRateCallback(TrainerCallback):
    """This rank's real audio seconds per second of training: no warm-up, evaluation or saving."""

    def __init__(self, backend: Backend, skipped_steps: int) -> None:
        self.backend, self.skipped_steps = backend, skipped_steps
        self.on_train_begin()

    def count(self, dataset: SpeechDataset, clips: Iterable[int]) -> None:
        if self._watch.steps >= 0:
            self._seconds += sum(dataset.lengths[clip] for clip in clips if clip != FILLER) / dataset.sampling_rate

    def rate(self) -> float | None:
        return self._seconds / self._watch.elapsed() if self._watch.steps > 0 else None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._watch, self._seconds = Stopwatch(self.backend, self.skipped_steps), 0.0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._watch.count_step()

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._watch.forget_time_since_last_event()

    on_save = on_evaluate


class ProgressBarCallback(TrainerCallback):
    """Puts the latest of each headline figure beside transformers' bar, if there is one."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self.callbacks = callbacks

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for callback in self.callbacks:
            if hasattr(bar := getattr(callback, "training_bar", None), "set_postfix_str"):
                latest = {name: row[name] for row in state.log_history for name in _ON_THE_BAR if name in row}
                text = ", ".join(form.format(latest[name]) for name, form in _ON_THE_BAR.items() if name in latest)
                bar.set_postfix_str(text)  # type: ignore[union-attr]
