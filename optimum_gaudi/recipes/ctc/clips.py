"""Which clips a run trains and evaluates on."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter
from typing import Any

from ...data.batching import SpeechDataset
from ...data.corpus import Corpus
from ...data.readers import Columns
from ...data.utterance import Utterance
from ...errors import UsageError, some_of
from ...log import logger
from .arguments import DataArguments


def select_clips(data: DataArguments, do_train: bool, do_eval: bool) -> tuple[list[Utterance], list[Utterance]]:
    """The training and evaluation utterances, with every file's header read.

    When neither phase is asked for, the run trains, and evaluates if the corpus has a split for it.
    """
    corpus = Corpus.open(data.dataset_dir or data.dataset_name, Columns(data.audio_column_name, data.text_column_name))
    train_split = _local_names(data.train_split_name, corpus, data) or corpus.splits_named("train")
    eval_split = _local_names(data.eval_split_name, corpus, data)

    train: list[Utterance] = []
    if do_train or not do_eval:
        if train_split is None and len(corpus.splits) > 1:
            raise UsageError(
                f"{corpus.root} has no split called train. Choose among {some_of(corpus.splits)} "
                "with --train_split_name."
            )
        train = corpus.select(train_split)[: data.max_train_samples]

    evaluation: list[Utterance] = []
    if do_eval or not do_train:
        trained_on = {utterance.split for utterance in train}
        held_out = Corpus(corpus.root, [clip for clip in corpus.utterances if clip.split not in trained_on])
        eval_split = eval_split or held_out.splits_named("test", "valid", "dev")
        if eval_split is not None or not train:
            evaluation = corpus.select(eval_split)[: data.max_eval_samples]
        elif do_eval:
            raise UsageError(
                f"{corpus.root} has no held-out test or validation split. Name one with --eval_split_name, "
                "or drop --do_eval."
            )

    with ThreadPoolExecutor(data.preprocessing_num_workers or 1) as pool:
        list(pool.map(attrgetter("duration"), train + evaluation))
    return train, evaluation


def _local_names(expression: str | None, corpus: Corpus, data: DataArguments) -> str | None:
    """The Hub's LibriSpeech split names as folder names: with config "clean", "train.100" is train-clean-100."""
    if expression is None:
        return None
    names = []
    for name in expression.split("+"):
        part, *rest = name.replace("validation", "dev").split(".")
        config = [data.dataset_config_name] if data.dataset_config_name in ("clean", "other") else []
        folder = "-".join([part, *config, *rest])
        names.append(folder if name not in corpus.splits and folder in corpus.splits else name)
    return "+".join(names)


def trainable_subset(dataset: SpeechDataset, model: Any, data: DataArguments) -> SpeechDataset:
    """`dataset` without the clips that are out of bounds or that CTC cannot align, which the log names."""
    assert dataset.labels is not None
    # A header's length may be one sample more than the decoder returns.
    frame_counts = model.count_frames([length - 1 for length in dataset.lengths])
    kept, left_out = [], defaultdict(list)
    for index, (clip, labels, frames) in enumerate(zip(dataset.clips, dataset.labels, frame_counts, strict=True)):
        if clip.duration > data.max_duration_in_seconds:
            left_out[f"longer than --max_duration_in_seconds {data.max_duration_in_seconds:g}"].append(clip.id)
        elif clip.duration < data.min_duration_in_seconds:
            left_out[f"shorter than --min_duration_in_seconds {data.min_duration_in_seconds:g}"].append(clip.id)
        elif frames < max(_frames_needed(labels), 1):
            left_out["too short for their transcript"].append(clip.id)
        else:
            kept.append(index)

    if not kept:
        reasons = "; ".join(f"{len(ids)} are {reason}" for reason, ids in left_out.items())
        raise UsageError(f"No clip is left to train on: {reasons}. Change the limits or the corpus.")
    for reason, ids in left_out.items():
        logger.warning("Left out of training: %d clips %s (%s).", len(ids), reason, some_of(ids))
    return replace(dataset, clips=[dataset.clips[i] for i in kept], labels=[dataset.labels[i] for i in kept])


def _frames_needed(labels: Sequence[int]) -> int:
    return len(labels) + sum(left == right for left, right in pairwise(labels))
