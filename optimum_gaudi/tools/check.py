"""What is wrong with a corpus, and how it would be batched."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checkpoints import Checkpoint
from ..data.audio.waveforms import sample_count
from ..data.batching.buckets import plan_buckets
from ..data.corpora import screening
from ..data.corpora.corpus import Corpus, ReadOptions
from ..data.corpora.screening import Finding, without
from ..data.text.vocabulary import LabelEncoder, clean, list_characters
from ..data.utterance import Utterance
from ..errors import UsageError
from ..recipes.clips import out_of_bounds
from ..recipes.ctc.labels import unalignable
from ..recipes.seq2seq import beyond_the_decoder, beyond_the_window, encode_labels

_WHISPER_PREFIX = 3  # Language, task and no timestamps.
_HISTOGRAM_EDGES = (0, 1, 2, 4, 6, 8, 10, 12, 15, 20, 30, 60, 600, float("inf"))


@dataclass(frozen=True)
class Batching:
    """The flags of `finetune` that decide its buckets."""

    rows: int
    seconds: float | None
    max_graphs: int
    shortest: float
    longest: float

    def __post_init__(self) -> None:
        if min(self.rows, self.max_graphs) < 1 or not 0 < (1 if self.seconds is None else self.seconds) < 1e9:
            raise UsageError(
                "The batch size, --batch_seconds and --max_graphs must be positive. Raise the one that is not."
            )


def check(
    data: Any, model: str | None, options: ReadOptions, split: str | None, batching: Batching, threads: int
) -> dict[str, Any]:
    """Decodes every clip once. Of `model`, only the config and the vocabulary are read."""
    corpus = Corpus.open(data, options)
    clips, checkpoint = corpus.select(split), None if model is None else Checkpoint(model, token=options.token)
    config = checkpoint and checkpoint.config()
    rate = checkpoint.feature_extractor().sampling_rate if checkpoint else 16_000

    findings = screening.unreadable(clips, threads)
    screening.refuse_if_mostly_unreadable(clips, findings, share=1)
    readable = without(clips, findings)
    findings += screening.unfit(readable, options.needs)
    usable = without(readable, findings)
    findings += screening.misstated(usable)
    faults, digests = screening.listen(usable, rate, threads)
    findings += faults
    findings += screening.repeated([clip for clip in usable if id(clip) in digests], lambda clip: digests[id(clip)])
    findings += (Finding(clip, "with an empty transcript") for clip in usable if clip.text == "")
    text_findings, unknown = _check_text(usable, checkpoint, config, rate) if checkpoint else ([], Counter())
    findings += text_findings

    trained = (split or corpus.splits_for("train") or "").split("+")
    training = [clip for clip in usable if split or trained == [""] or clip.split in trained]
    outside = list(out_of_bounds(training, batching.shortest, batching.longest))
    blocked = (finding for finding in findings if finding.problem in ("too short for their transcript", "unreadable"))
    by_split: dict[str, list[float]] = {}
    for clip in readable:
        by_split.setdefault(clip.split or "all", []).append(clip.duration)
    window = checkpoint.feature_extractor().n_samples if checkpoint and config.is_encoder_decoder else None  # type: ignore[union-attr]
    counts, _ = np.histogram([clip.duration for clip in readable], _HISTOGRAM_EDGES)
    return {
        "clips": len(clips),
        "hours": sum(clip.duration for clip in readable) / 3600,
        "splits": {name: {"clips": len(each), "hours": sum(each) / 3600} for name, each in by_split.items()},
        "problems": [finding.as_row() for finding in findings],
        "unknown_characters": dict(unknown.most_common()),
        "histogram": [{"from": low, "clips": int(count)} for low, count in zip(_HISTOGRAM_EDGES, counts, strict=False)],
        "outside_duration_limits": len(outside),
        **_plan(without(training, [*outside, *blocked]), rate, batching, window),
    }


def _check_text(
    clips: Sequence[Utterance], checkpoint: Checkpoint, config: Any, rate: int
) -> tuple[list[Finding], Counter[str]]:
    if config.is_encoder_decoder:
        labels = encode_labels(checkpoint.tokenizer(), [clip.text or "" for clip in clips], [0] * _WHISPER_PREFIX)
        too_long = beyond_the_window(clips, checkpoint.feature_extractor())
        return [*too_long, *beyond_the_decoder(clips, labels, config)], Counter()
    if not checkpoint.has_vocabulary():  # `finetune` would build one, with a token for each character.
        spelled = [list(map(ord, clean(clip.text or "", "").lower())) for clip in clips]
        return list(unalignable(clips, spelled, config, rate)), Counter()
    encoder, total = LabelEncoder(checkpoint.tokenizer()), Counter[str]()
    findings = list(unalignable(clips, [encoder.encode(clip.text or "") for clip in clips], config, rate))
    for clip in clips:
        if unknown := encoder.coverage([clip.text or ""]).unknown:
            total += unknown
            findings.append(Finding(clip, "with characters outside the vocabulary", f"{list_characters(unknown)}."))
    return findings, total


def _plan(clips: Sequence[Utterance], rate: int, batching: Batching, window: int | None) -> dict[str, Any]:
    budget = None if batching.seconds is None else max(round(batching.seconds * rate), 1)
    lengths = [sample_count(clip, rate) for clip in clips]
    plan = plan_buckets(
        lengths,
        None if budget else batching.rows,
        batching.max_graphs,
        max_samples=budget,
        widths=[window] * len(lengths) if window else None,
    )
    buckets = [
        {"rows": bucket.shape.rows, "seconds": bucket.shape.samples / rate, "clips": len(bucket.members)}
        for bucket in reversed(plan.buckets)
    ]
    return {"buckets": buckets, "padding": plan.padding}
