"""Leaving out the clips that are too long or too short to train on."""

from collections.abc import Iterator, Sequence

from ..data.corpora.screening import MAX_TRAINING_SECONDS, Finding
from ..data.utterance import Utterance
from ..models.frontend import Frontend
from .arguments import TranscribedCorpusArguments
from .clips import Clips

ORDINARY_SECONDS = 40.0
"""Without --max_duration_in_seconds, the longest clip that a CTC model trains on."""
FULL_BATCH_SECONDS = 20.0
"""A batch of longer clips then has fewer rows, so that it holds no more audio."""
CUT_THEM = "Cut them into shorter clips, as optimum-gaudi align --cut does"


def limit_durations(clips: Clips, data: TranscribedCorpusArguments, frontend: Frontend) -> None:
    asked, window = data.max_duration_in_seconds, _window_of(frontend)
    hardest = min(window or MAX_TRAINING_SECONDS, MAX_TRAINING_SECONDS)
    too_long = [*beyond_the_window(clips.everything, frontend)] if window else _beyond_one_pass(clips.everything)
    if asked is not None and asked <= hardest:
        clips.leave_out(too_long, of_evaluation_too=True)
    else:
        remedy = f"{CUT_THEM}, or leave them out with --max_duration_in_seconds {hardest:g}."
        clips.leave_out_unasked(too_long, remedy, of_evaluation_too=True)
    clips.leave_out(too_short(clips.train, data.min_duration_in_seconds))
    if asked is not None:
        clips.leave_out(_longer_than(clips.train, asked))
    elif clips.rules == 1:
        clips.leave_out(_longer_than(clips.train, 30.0 if window else 20.0))
    elif not window:
        remedy = f"{CUT_THEM}, or set --max_duration_in_seconds: higher to train on them, or the same to do without."
        clips.leave_out_unasked(_longer_than(clips.train, ORDINARY_SECONDS), remedy)


def beyond_the_window(clips: Sequence[Utterance], frontend: Frontend) -> Iterator[Finding]:
    """Stock cuts their audio short and keeps their whole text."""
    if window := _window_of(frontend):
        problem = f"longer than Whisper's {window:g} s"
        yield from (Finding(clip, problem, _length_of(clip)) for clip in clips if clip.duration > window)


def too_short(clips: Sequence[Utterance], shortest: float) -> list[Finding]:
    problem = f"shorter than --min_duration_in_seconds {shortest:g}"
    return [Finding(clip, problem, _length_of(clip)) for clip in clips if clip.duration < shortest]


def _longer_than(clips: Sequence[Utterance], longest: float) -> list[Finding]:
    problem = f"longer than --max_duration_in_seconds {longest:g}"
    return [Finding(clip, problem, _length_of(clip)) for clip in clips if clip.duration > longest]


def _beyond_one_pass(clips: Sequence[Utterance]) -> list[Finding]:
    problem, remedy = f"longer than {MAX_TRAINING_SECONDS:g} s", "Cut it up, or score it with optimum-gaudi evaluate."
    return [Finding(clip, problem, remedy) for clip in clips if clip.duration > MAX_TRAINING_SECONDS]


def _window_of(frontend: Frontend) -> float | None:
    return frontend.window / frontend.sampling_rate if frontend.has_fixed_window else None


def _length_of(clip: Utterance) -> str:
    return f"It is {clip.duration:.2f} s."
