"""Transcribing files and scoring a corpus."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO

from ..data.corpus import Corpus, gather_inputs
from ..data.readers import Columns
from ..data.utterance import Utterance
from ..inference.output import TranscriptWriter
from ..inference.scoring import error_rates
from ..inference.transcriber import Transcriber, check_durations
from ..log import logger

# Loading takes seconds, so it waits until the inputs have been checked.
LoadTranscriber = Callable[[], Transcriber]


def transcribe(
    inputs: Sequence[str],
    load: LoadTranscriber,
    stream: TextIO,
    *,
    split: str | None = None,
    audio_column: str | None = None,
    format: str | None = None,
    output: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Write the transcripts of files, folders and corpora, in input order, under `output` or else to `stream`."""
    utterances = gather_inputs(inputs, split, Columns(audio_column, with_text=False))
    check_durations(utterances)
    writer = TranscriptWriter(utterances, format, output, overwrite)
    writer.write(load()._transcribe(utterances, progress=True).texts, stream)


def evaluate(
    data: str, load: LoadTranscriber, *, split: str | None = None, columns: Columns | None = None
) -> dict[str, float]:
    """Error rates and speed on a corpus: by default on its test split, else validation, else all of it."""
    corpus = Corpus.open(data, columns or Columns())
    split = split or corpus.splits_named("test", "valid", "dev")
    utterances: list[Utterance] = corpus.select(split)
    check_durations(utterances)
    transcriber = load()
    logger.info("Scoring %d clips of %s.", len(utterances), f"the split {split}" if split else "the whole corpus")
    result = transcriber._transcribe(utterances, progress=True)
    audio_seconds = sum(utterance.duration for utterance in utterances)
    return error_rates([utterance.text or "" for utterance in utterances], result.texts) | {
        "clips": len(utterances),
        "audio_seconds": audio_seconds,
        "rtfx": audio_seconds / result.seconds,
        "padding": result.plan.padding,
        "shapes": len(result.plan.shapes),
    }
