"""Measuring a model for FP8 on the clips that it is given."""

from collections.abc import Sequence
from pathlib import Path

from ..backends.memory import explained_if_out_of_memory
from ..data.audio.waveforms import Clip
from ..errors import UsageError, first_line
from ..execution.fp8.measurements import Measurements
from ..execution.fp8.measuring import Measurer
from ..log import logger
from .engine import Engine
from .excerpts import excerpts
from .jobs.writing import check_writable_folder, replace_file

DEFAULT_EXCERPTS = 64


class Calibration:
    """Keeps `file` up to date with all that it has heard."""

    def __init__(self, engine: Engine, file: Path, most: int = DEFAULT_EXCERPTS) -> None:
        check_writable_folder(file.parent, "place for the measurements")
        self._engine, self._file, self._most, self._measure = engine, file, most, Measurer(engine.runner.model)

    def __call__(self, clips: Sequence[Clip]) -> Measurements | None:
        """None if no clip has audio to measure on."""
        engine = self._engine
        if not (
            waveforms := excerpts(
                clips, engine.sampling_rate, min(engine.longest_row, 30 * engine.sampling_rate), self._most
            )
        ):
            logger.warning("No clip has a tenth of a second of readable audio, so nothing was measured.")
            return None
        seconds = sum(len(waveform) for _, waveform in waveforms) / engine.sampling_rate
        logger.info("Measuring for FP8 on %d excerpts, %.0f s in all.", len(waveforms), seconds)
        engine.runner.model.eval()
        with explained_if_out_of_memory("Measure on shorter clips, or with --device cpu."):
            measurements = self._measure(engine.unpadded_inputs(waveforms), seconds)
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._file, measurements.as_json())
        except OSError as error:
            raise UsageError(f"Cannot write {self._file} ({first_line(error)}). Choose another place.") from error
        return measurements
