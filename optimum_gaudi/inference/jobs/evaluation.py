"""Scoring transcripts against a corpus."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from ...data.corpora.corpus import ReadOptions
from ...data.utterance import Utterance
from ...errors import UsageError
from ...log import logger
from ..ctc.search.scorer import LM_WEIGHT, WORD_BONUS
from ..ctc.search.tuning import Weights, best_weights
from ..english import english_normalizer
from ..scoring import NORMALIZATIONS, Normalization, Score, totals
from .comparison import CONFIDENCE, difference
from .crew import Crew, Model
from .job import Job
from .reports import clips_to_score, reserved, speed_of, write_rows


class _Scored(NamedTuple):
    clip: Utterance
    name: str
    text: str
    seconds: float
    score: Score

    def as_row(self) -> dict[str, Any]:
        score = self.score
        return {
            "id": self.name,
            "audio": str(self.clip.audio),
            "duration": self.seconds,
            "reference": self.clip.text,
            "text": self.text,
            "wer": score.errors / score.words if score.words else None,
            "cer": score.character_errors / score.characters if score.characters else None,
            **{name: getattr(score, name) for name in ("substitutions", "deletions", "insertions", "words")},
        }


class Evaluation:
    """One model's. `language` is that of the rows which name none."""

    def __init__(self, model: str, normalization: Normalization, language: str | None) -> None:
        self.model, self._normalization, self._language = model, normalization, language
        self.clips: list[_Scored] = []

    @property
    def scores(self) -> list[Score]:
        return [each.score for each in self.clips]

    def add(self, clip: Utterance, name: str, text: str, seconds: float) -> None:
        score = Score.of(clip.text or "", text, "", self._normalization, clip.language or self._language)
        self.clips.append(_Scored(clip, name, text, seconds, score))

    def keep_only(self, clips: Sequence[Utterance]) -> None:
        wanted = set(map(id, clips))
        self.clips = [each for each in self.clips if id(each.clip) in wanted]

    def summary(self, worst: int) -> dict[str, Any]:
        ranked = sorted((each for each in self.clips if each.score.errors), key=lambda each: -each.score.errors)
        return totals(self.scores) | {
            "clips": len(self.clips),
            "audio_seconds": sum(each.seconds for each in self.clips),
            "worst": [each.as_row() | {"alignment": each.score.aligned()} for each in ranked[:worst]],
        }


def _rows_of(evaluations: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """A row per clip, or for several models one per clip and model."""
    return [
        each.as_row() | ({"model": evaluation.model} if len(evaluations) > 1 else {})
        for same_clip in zip(*(evaluation.clips for evaluation in evaluations), strict=True)
        for evaluation, each in zip(evaluations, same_clip, strict=True)
    ]


def evaluate(
    data: Any,
    models: Sequence[Model],
    options: ReadOptions,
    *,
    split: str | None = None,
    normalization: str = "standard",
    worst: int = 5,
    output: Path | None = None,
    overwrite: bool = False,
    crew: Crew | None = None,
    tunes: bool = False,
) -> dict[str, Any]:
    """Error rates and speed on a corpus: by default on its test split, else validation, else all of it.

    For several models, each one's under "models", and how each differs from those before it under "differences".
    With `tunes` the validation split comes first, and the language model gets the weights that suit it best.
    """
    if normalization not in NORMALIZATIONS:
        raise UsageError(f"Unknown normalization {normalization!r}. Choose {' or '.join(NORMALIZATIONS)}.")
    if worst < 0:
        raise UsageError(f"--worst is {worst}. Set it to 0 or more.")
    with reserved(output, overwrite):
        job, names, split = clips_to_score(data, options, split, tunes)
        normalize = (
            english_normalizer([model.name for model in models]) if normalization == "english" else normalization
        )
        runs = [(_tune if tunes else _score)(model, job, names, normalize, crew or Crew()) for model in models]
        for evaluation, _ in runs:
            evaluation.keep_only(job.clips)
        shared = {
            "split": split,
            "normalization": f"{normalization}: {NORMALIZATIONS[normalization]}",
            "failed": [finding.as_row() for finding in job.failures],
        }
        results = [evaluation.summary(worst) | speed | shared for evaluation, speed in runs]
        if output is not None:
            write_rows(output, _rows_of([evaluation for evaluation, _ in runs]))
    if len(models) == 1:
        return results[0]
    return shared | {
        "models": [{"model": model.name} | result for model, result in zip(models, results, strict=True)],
        "differences": [
            {"model": later.model, "against": earlier.model} | difference(later.scores, earlier.scores)
            for (earlier, _), (later, _) in combinations(runs, 2)
        ],
        "confidence": CONFIDENCE,
    }


def _score(
    model: Model, job: Job, names: Mapping[int, str], normalize: Normalization, crew: Crew
) -> tuple[Evaluation, dict[str, Any]]:
    run = crew.share(model, job.clips)
    heard = [(clip, transcript.text, transcript.duration) for clip, transcript in job.results(run)]
    speed, steps = speed_of(run, job, sum(duration for *_, duration in heard)), run.usage.decoder
    return _evaluation(model, run.engine, heard, names, normalize), speed | {
        "skipped_seconds": job.skipped,
        "busy_slots": steps.busy_slot_steps / steps.slot_steps if steps.slot_steps else None,
    }


def _tune(
    model: Model, job: Job, names: Mapping[int, str], normalize: Normalization, crew: Crew
) -> tuple[Evaluation, dict[str, Any]]:
    """The model runs once. The speed is that of one search with it."""
    run = crew.share(model._replace(load=partial(_undecoded, model.load)), job.clips)
    hearings = list(job.results(run))
    engine: Any = run.engine

    def evaluation_at(weights: Weights) -> Evaluation:
        scorer, heard = engine.scorer_for(replace(engine.options, lm_weight=weights[0], word_bonus=weights[1])), []
        for clip, (frames, duration) in hearings:
            (transcription := engine.transcription(scorer)).add(0, frames)
            heard.append((clip, transcription.result(duration).text, duration))
        return _evaluation(model, engine, heard, names, normalize)

    def wer_at(weights: Weights) -> float:
        wer = totals(evaluation_at(weights).scores)["wer"]
        logger.info("--lm_weight %g --word_bonus %g: WER %.2f%%", *weights, 100 * wer)
        return wer

    speed_of(run, job, seconds := sum(duration for _, (_, duration) in hearings))  # Refuses if no clip is left.
    start = {"lm_weight": LM_WEIGHT, "word_bonus": WORD_BONUS} | engine.options.weights
    best, trials = best_weights(wer_at, (start["lm_weight"], start["word_bonus"]))
    started, evaluation = time.perf_counter(), evaluation_at(best)
    run.seconds += time.perf_counter() - started
    figures = {"skipped_seconds": 0.0, "busy_slots": None} | dict(zip(start, best, strict=True))
    tried = [dict(zip(start, weights, strict=True), wer=wer) for weights, wer in trials.items()]
    return evaluation, speed_of(run, job, seconds) | figures | {"trials": tried}


def _undecoded(load: Callable[[], Any]) -> Any:
    (engine := load()).hand_over(lambda _, hearing: hearing)
    return engine


def _evaluation(
    model: Model,
    engine: Any,
    heard: Iterable[tuple[Utterance, str, float]],
    names: Mapping[int, str],
    normalize: Normalization,
) -> Evaluation:
    evaluation = Evaluation(model.name, normalize, engine.language)
    for clip, text, duration in heard:
        evaluation.add(clip, names[id(clip)], engine.spaced_like(clip.text or "", text), duration)
    return evaluation
