"""Measuring a model for FP8 on the clips that it is given."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.memory import explained_if_out_of_memory
from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import Clip, Waveform
from ..errors import UsageError, first_line
from ..execution.fp8.measurements import Measurements
from ..execution.fp8.measuring import Measurer
from ..files import check_writable_folder, replace_file
from ..log import logger
from .pipelines.base import Recognizer
from .segmenters.windows import Windows

DEFAULT_EXCERPTS = 64


class Calibration:
    """Keeps `file` up to date with all the audio that it has been given."""

    def __init__(self, model: Any, file: Path, most: int = DEFAULT_EXCERPTS) -> None:
        check_writable_folder(file.parent, "place for the measurements")
        self._file, self._most, self._measure = file, most, Measurer(model)

    def __call__(self, pipeline: Recognizer, clips: Sequence[Clip]) -> Measurements | None:
        """None if no clip has audio to measure on."""
        if not (excerpts := _excerpts(pipeline, clips, self._most)):
            logger.warning("No clip has a tenth of a second of readable audio, so nothing was measured.")
            return None
        seconds = sum(len(waveform) for _, waveform in excerpts) / pipeline.sampling_rate
        logger.info("Measuring for FP8 on %d excerpts, %.0f s in all.", len(excerpts), seconds)
        pipeline.runner.model.eval()
        with pipeline.runner.exclusive(), explained_if_out_of_memory("Measure on shorter clips, or with --device cpu."):
            measurements = self._measure(pipeline.unpadded_inputs(excerpts), seconds)
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._file, measurements.as_json())
        except OSError as error:
            raise UsageError(f"Cannot write {self._file} ({first_line(error)}). Choose another place.") from error
        return measurements


def _excerpts(pipeline: Recognizer, clips: Sequence[Clip], most: int) -> list[tuple[Clip, Waveform]]:
    """Evenly spaced among all stretches of up to 30 s. Damaged clips are for the caller to report."""
    rate, lengths = pipeline.sampling_rate, np.array(list(map(pipeline.length_of, clips)), np.int64)
    counts = np.where(lengths >= rate // 10, -(-lengths // (width := min(pipeline.longest_chunk, 30 * rate))), 0)
    ends, total, found = counts.cumsum(), int(counts.sum()), []
    wanted = {(2 * index + 1) * total // (2 * min(most, total)) for index in range(min(most, total))}
    for index in np.unique(np.searchsorted(ends, sorted(wanted), side="right")):
        windows = chain.from_iterable(map(Windows(width, width, 1).feed, chain(clips[index].blocks(rate), [None])))
        with suppress(AudioError):
            for number, window in enumerate(windows, ends[index] - counts[index]):
                if number in wanted and len(window.samples) >= rate // 10:
                    found.append((clips[index], window.samples.copy()))
    return found
