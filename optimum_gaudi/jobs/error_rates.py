"""Scoring transcripts against a corpus's text."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from ..data.corpora.corpus import ReadOptions
from ..data.text.scoring import NORMALIZATIONS, Normalization, Score, totals
from ..data.utterance import Utterance
from ..errors import UsageError
from ..inference.loading import Model
from ..inference.options import RunOptions
from ..inference.pipelines.ctc.search.tuning import Weights, best_weights
from ..log import logger
from .comparison import CONFIDENCE, difference
from .driver import Job, Outcome
from .english import english_normalizer
from .outputs import Collected

Row = dict[str, Any]
Run = tuple[Collected, Outcome]


class ErrorRates:
    def __init__(self, jobs: Sequence[Job], normalization: str, tunes: bool) -> None:
        """With `tunes`, the language model gets the best weights."""
        self.jobs, self._name, self._tunes = jobs, normalization, tunes

    @staticmethod
    def plan(models: Sequence[Any], reading: ReadOptions, normalization: Any, tunes: bool) -> tuple[list[Job], Row]:
        """The jobs and the other arguments. Each of `models` is a `Model` or a pipeline."""
        if (name := normalization or "standard") not in NORMALIZATIONS:
            raise UsageError(f"Unknown normalization {normalization!r}. Choose {' or '.join(NORMALIZATIONS)}.")
        if reading.label_column is not None:
            raise UsageError("--label_column_name does not apply to a model that transcribes. Drop it.")
        if tunes and not (len(models) == 1 and isinstance(models[0], Model) and models[0].options.lm):
            raise UsageError("--tune_lm chooses the weights of a language model. Give --lm, and one --model.")
        for model in (each for each in models[1:] if isinstance(each, Model)):
            if file := model.precision(model.recognizer_kind).config.file:
                raise UsageError(f"QUANT_CONFIG's {file} is for one model. Give one --model, or unset it.")
        own = {"job": "evaluate", "normalization": name, "number of models": len(models), "tune_lm": tunes}
        return [_job(model, own) for model in models], {"normalization": name, "tunes": tunes}

    def prepare(self, clips: Sequence[Utterance]) -> None:
        names = [job.model_name for job in self.jobs]
        self._normalize: Normalization = english_normalizer(names) if self._name == "english" else self._name

    def summarize(self, pipeline: Any, clip: Utterance, result: Any) -> Any:
        return (pipeline, result) if self._tunes else _summary(pipeline, clip, result)

    def report(self, clips: Sequence[Utterance], runs: Sequence[Run], shared: Row, worst: int) -> tuple[Row, list[Row]]:
        """For several models, each one's figures are under "models", and how each differs from those before it."""
        shared = shared | {"normalization": f"{self._name}: {NORMALIZATIONS[self._name]}"}
        names, reports, tables, scores = [job.model_name for job in self.jobs], [], [], []
        for name, (output, outcome) in zip(names, runs, strict=True):
            results, figures = [output.results[id(clip)] for clip in clips], dict[str, Any]()
            if self._tunes:
                results, figures = self._tune(clips, results, outcome)
            scores.append(self._scores(clips, results))
            rows = list(map(_row, [output.names[id(clip)] for clip in clips], clips, results, scores[-1]))
            ranked = sorted(zip(scores[-1], rows, strict=True), key=lambda each: -each[0].errors)[:worst]
            figures = {
                "clips": len(clips),
                "audio_seconds": sum(result["duration"] for result in results),
                "skipped_seconds": sum(result["skipped"] for result in results),
                "worst": [row | {"alignment": score.aligned()} for score, row in ranked if score.errors],
                "warnings": outcome.warnings,
            } | figures
            reports.append(totals(scores[-1]) | outcome.speed | figures | shared)
            tables.append([row | {"model": name} for row in rows] if len(names) > 1 else rows)
        rows = [row for of_one_clip in zip(*tables, strict=True) for row in of_one_clip]
        if len(names) == 1:
            return reports[0], rows
        return shared | {
            "models": [{"model": name} | report for name, report in zip(names, reports, strict=True)],
            "differences": [
                {"model": names[later], "against": names[earlier]} | difference(scores[later], scores[earlier])
                for earlier, later in combinations(range(len(names)), 2)
            ],
            "confidence": CONFIDENCE,
        }, rows

    def _scores(self, clips: Sequence[Utterance], results: Sequence[Row]) -> list[Score]:
        pairs = zip(clips, results, strict=True)
        return [Score.of(c.text or "", x["text"], "", self._normalize, c.language or x["language"]) for c, x in pairs]

    def _tune(self, clips: Sequence[Utterance], emissions: Sequence[Any], outcome: Outcome) -> tuple[list[Row], Row]:
        """The model has run once. The speed is that of one search with it."""
        pipeline, names = emissions[0][0], ("lm_weight", "word_bonus")

        def results_at(weights: Weights) -> list[Row]:
            ctc = pipeline.with_options(replace(pipeline.options, lm_weight=weights[0], word_bonus=weights[1]))
            return [_summary(ctc, clip, ctc.transcribe(each)) for clip, (_, each) in zip(clips, emissions, strict=True)]

        def wer_at(weights: Weights) -> float:
            wer = totals(self._scores(clips, results_at(weights)))["wer"]
            logger.info("--lm_weight %g --word_bonus %g: WER %.2f%%", *weights, 100 * wer)
            return wer

        best, trials = best_weights(wer_at, (pipeline.options.lm_weight, pipeline.options.word_bonus))
        started, results = time.perf_counter(), results_at(best)
        seconds = outcome.audio_seconds / outcome.speed["rtfx"] + time.perf_counter() - started
        tried = [dict(zip(names, weights, strict=True), wer=wer) for weights, wer in trials.items()]
        return results, dict(zip(names, best, strict=True), trials=tried, rtfx=outcome.audio_seconds / seconds)


def _job(model: Any, own: Row) -> Job:
    if isinstance(model, Model):
        return Job.of(
            model, model.recognizer_kind, Model.emitter if own["tune_lm"] else Model.recognizer, "text", **own
        )
    name = model.runner.model.name_or_path or type(model.runner.model).__name__
    return Job(name, lambda _: model, "text", run=RunOptions(workers=model.workers))


def _summary(pipeline: Any, clip: Utterance, transcript: Any) -> Row:
    row = {"text": pipeline.spaced_like(clip.text or "", transcript.text), "language": pipeline.language}
    return row | {"duration": transcript.duration, "skipped": transcript.skipped, "warnings": list(transcript.warnings)}


def _row(name: str, clip: Utterance, result: Row, score: Score) -> Row:
    return {
        "id": name,
        "audio": str(clip.audio),
        "duration": result["duration"],
        "reference": clip.text,
        "text": result["text"],
        "wer": score.errors / score.words if score.words else None,
        "cer": score.character_errors / score.characters if score.characters else None,
        **{count: getattr(score, count) for count in ("substitutions", "deletions", "insertions", "words")},
        "warnings": result["warnings"],
    }
