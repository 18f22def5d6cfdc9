"""Scoring a classifier against a corpus's labels."""

from collections import Counter
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

from ..data.corpora.corpus import ReadOptions
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..inference.options import VECTORS
from ..inference.pipelines.vectors import Labels
from ..log import logger
from .driver import Job
from .error_rates import Row, Run


class Accuracy:
    def __init__(self, jobs: Sequence[Job], classes: Sequence[str]) -> None:
        self._model_name, self._known = jobs[0].model_name, classes

    @staticmethod
    def plan(models: Sequence[Any], reading: ReadOptions, normalization: Any, tunes: bool) -> tuple[list[Job], Row]:
        """The jobs and the other arguments."""
        if len(models) > 1:
            raise UsageError("Classifiers are scored one at a time. Give one --model.")
        given = {"normalization": normalization, "text_column_name": reading.text_column, "tune_lm": tunes}
        for name in filter(given.get, given):
            raise UsageError(f"--{name} does not apply to a classifier. Drop it.")
        classes = [str(label) for label in models[0].checkpoint.config().id2label.values()]
        return [Job.of(models[0], VECTORS, methodcaller("classifier", 1), "label", job="evaluate")], {
            "classes": classes
        }

    def prepare(self, clips: Sequence[Utterance]) -> None:
        """Refuses labels that the model cannot give, before it runs."""
        labels = {clip.label for clip in clips if clip.label is not None}
        self._classes = _classes_of(labels, self._model_name, self._known)

    def summarize(self, pipeline: Any, clip: Utterance, labels: Labels) -> Row:
        ((label, score),) = labels.scores.items()
        return {"duration": labels.duration, "label": label, "score": score, "warnings": list(labels.warnings)}

    def report(self, clips: Sequence[Utterance], runs: Sequence[Run], shared: Row, worst: int) -> tuple[Row, list[Row]]:
        ((output, outcome),) = runs
        rows: list[Row] = [
            {"id": output.names[id(clip)], "audio": str(clip.audio), "duration": None}
            | {"reference": self._classes[clip.label or ""], **output.results[id(clip)]}
            for clip in clips
        ]
        pairs, totals = Counter((x["reference"], x["label"]) for x in rows), Counter(x["reference"] for x in rows)
        return shared | outcome.speed | {
            "accuracy": sum(pairs[name, name] for name in totals) / len(rows),
            "clips": len(rows),
            "audio_seconds": sum(row["duration"] for row in rows),
            "classes": {name: {"clips": n, "recall": pairs[name, name] / n} for name, n in sorted(totals.items())},
            "confusions": [
                {"reference": reference, "label": label, "clips": count}
                for (reference, label), count in pairs.most_common()
                if reference != label
            ],
            "warnings": outcome.warnings,
        }, rows


def _classes_of(labels: set[str], name: str, known: Sequence[str]) -> dict[str, str]:
    """Each as the model spells it, where only its letter case differs."""
    by_case = {label.casefold(): label for label in known}
    classes = {label: label if label in known else by_case.get(label.casefold(), label) for label in labels}
    if unknown := sorted(set(classes.values()) - set(known)):
        if len(unknown) == len(set(classes.values())):
            raise UsageError(
                f"The corpus has the labels {some_of(unknown)}, and {name} knows {some_of(known)}. "
                "Rename them, or name another column with --label_column_name."
            )
        logger.warning("%s does not know the labels %s. Their clips count as errors.", name, some_of(unknown))
    return classes
