"""CTC fine-tuning, from a corpus and a checkpoint to a new checkpoint and its scores."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from transformers import EvalPrediction, Wav2Vec2Processor, set_seed

from ...checkpoints import Checkpoint
from ...data.batching import SpeechDataset
from ...data.utterance import Utterance
from ...data.vocabulary import LabelEncoder
from ...inference.scoring import error_rates
from ...log import logger
from ...training.arguments import GaudiTrainingArguments
from ...training.ctc import BucketedCTCTrainer, bucket_budget, plan_dataset, token_ids_by_clip
from ..output_folder import check_output_folder, forget_earlier_run
from .arguments import DataArguments, ModelArguments
from .clips import select_clips, trainable_subset
from .model import load_model


def finetune(model_args: ModelArguments, data_args: DataArguments, args: GaudiTrainingArguments) -> dict[str, float]:
    """Train and evaluate as the arguments say. Returns the metrics that all_results.json also holds."""
    output = Path(args.output_dir)
    check_output_folder(output, args.overwrite_output_dir, args.resume_from_checkpoint)
    # An evaluation schedule sets do_eval, but it does not mean "evaluate only".
    train_clips, eval_clips = select_clips(data_args, args.do_train or args.eval_strategy != "no", args.do_eval)

    set_seed(args.seed)
    checkpoint = Checkpoint(model_args.model_name_or_path, model_args.cache_dir, data_args.token)
    model, encoder = load_model(checkpoint, _texts(train_clips), model_args, data_args)
    feature_extractor = checkpoint.feature_extractor()
    train_set = eval_set = None
    if train_clips:
        train_set = trainable_subset(_labelled(train_clips, feature_extractor, encoder), model, data_args)
        _log_plan("Training", train_set, args.train_batch_size, args)
    if eval_clips:
        eval_set = _labelled(eval_clips, feature_extractor, encoder)
        _log_plan("Evaluation", eval_set, args.eval_batch_size, args)
    elif not args.do_train:
        logger.warning("The corpus has no held-out test or validation split, so this run reports no WER.")
    if data_args.preprocessing_only:
        return {}

    trainer = BucketedCTCTrainer(
        model=model,
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        processing_class=Wav2Vec2Processor(feature_extractor=feature_extractor, tokenizer=encoder.tokenizer),
        compute_metrics=_scorer(_texts(eval_clips), encoder),
    )
    metrics: dict[str, float] = {}
    if train_set is not None:
        if args.resume_from_checkpoint is None and args.should_save:
            forget_earlier_run(output, keep=Path(checkpoint.name))
        metrics |= trainer.train(args.resume_from_checkpoint).metrics | {"train_samples": len(train_set)}
        trainer.save_model()
        if args.should_save:
            feature_extractor.save_pretrained(output)  # Its own file is the one that transformers 4 reads.
        trainer.save_metrics("train", metrics)
        trainer.save_state()
    if eval_set is not None:
        scores = trainer.evaluate() | {"eval_samples": len(eval_set)}
        trainer.save_metrics("eval", scores)
        metrics |= scores
    return metrics


def _texts(utterances: Sequence[Utterance]) -> list[str]:
    return [utterance.text or "" for utterance in utterances]


def _labelled(utterances: Sequence[Utterance], feature_extractor: Any, encoder: LabelEncoder) -> SpeechDataset:
    labels = [encoder.encode(text) for text in _texts(utterances)]
    return SpeechDataset(utterances, feature_extractor.sampling_rate, feature_extractor.do_normalize, labels)


def _scorer(references: Sequence[str], encoder: LabelEncoder) -> Callable[[EvalPrediction], dict[str, float]]:
    def score(prediction: EvalPrediction) -> dict[str, float]:
        rows = token_ids_by_clip(prediction.predictions, prediction.label_ids)
        return error_rates(references, [encoder.tokenizer.decode(ids) for ids in rows], encoder.ignored)

    return score


def _log_plan(phase: str, dataset: SpeechDataset, rows: int, args: GaudiTrainingArguments) -> None:
    plan = plan_dataset(dataset, rows, bucket_budget(args), args.world_size)
    widths = ", ".join(f"{shape.samples / dataset.sampling_rate:.1f}" for shape in reversed(plan.shapes))
    minutes = plan.real_samples / dataset.sampling_rate / 60
    logger.info(
        f"{phase}: {len(dataset)} clips, {minutes:.1f} min, in buckets of {rows} x {widths} s; "
        f"{plan.padding:.1%} padding."
    )
