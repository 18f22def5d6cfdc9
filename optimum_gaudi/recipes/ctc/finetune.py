"""CTC fine-tuning, from a corpus and a checkpoint to a new checkpoint and its scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import Wav2Vec2Processor, set_seed

from ...checkpoints import Checkpoint
from ...data.batching import SpeechDataset
from ...data.utterance import Utterance
from ...data.vocabulary import LabelEncoder
from ...log import logger
from ...training.arguments import GaudiTrainingArguments
from ...training.ctc import CTCTrainer
from ..lora import with_lora
from ..model_card import RunDescription
from ..output_folder import check_output_folder
from ..run import log_plan, run
from .arguments import DataArguments, ModelArguments
from .clips import select_clips, trainable_subset
from .model import load_model


def finetune(model_args: ModelArguments, data_args: DataArguments, args: GaudiTrainingArguments) -> dict[str, float]:
    """Train and evaluate as the arguments say. Returns the metrics that all_results.json also holds."""
    check_output_folder(Path(args.output_dir), args.overwrite_output_dir, args.resume_from_checkpoint)
    # An evaluation schedule sets do_eval, but it does not mean "evaluate only".
    train_clips, eval_clips = select_clips(data_args, args.do_train or args.eval_strategy != "no", args.do_eval)

    set_seed(args.seed)
    checkpoint = Checkpoint(model_args.model_name_or_path, model_args.cache_dir, data_args.token)
    model, encoder = load_model(checkpoint, _texts(train_clips), model_args, data_args)
    feature_extractor = checkpoint.feature_extractor()
    train_set = eval_set = None
    if train_clips:
        train_set = trainable_subset(_labelled(train_clips, feature_extractor, encoder), model, data_args)
        log_plan(train_set, args, training=True)
    if eval_clips:
        eval_set = _labelled(eval_clips, feature_extractor, encoder)
        log_plan(eval_set, args, training=False)
    elif not args.do_train:
        logger.warning("The corpus has no held-out test or validation split, so this run reports no WER.")
    if data_args.preprocessing_only:
        return {}

    trainer = CTCTrainer(
        model=with_lora(model, model_args, ["lm_head"], args.is_sharded),
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        processing_class=Wav2Vec2Processor(feature_extractor=feature_extractor, tokenizer=encoder.tokenizer),
        ignored_characters=encoder.ignored,
    )
    corpus = data_args.dataset_dir or data_args.dataset_name
    return run(trainer, RunDescription("automatic-speech-recognition", checkpoint.name, corpus))


def _texts(utterances: Sequence[Utterance]) -> list[str]:
    return [utterance.text or "" for utterance in utterances]


def _labelled(utterances: Sequence[Utterance], feature_extractor: Any, encoder: LabelEncoder) -> SpeechDataset:
    labels = [encoder.encode(text) for text in _texts(utterances)]
    return SpeechDataset(utterances, feature_extractor.sampling_rate, feature_extractor.do_normalize, labels)
