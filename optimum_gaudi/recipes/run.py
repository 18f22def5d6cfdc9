"""What every recipe does once its trainer is built: train, save, evaluate and report."""

import copy
from functools import partial
from pathlib import Path

from ..data.batching.loading import SpeechDataset
from ..log import logger
from ..training.arguments import GaudiTrainingArguments
from ..training.batches.planned import BucketedTrainer, plan_dataset
from ..training.checkpoints.store import explained_if_unwritable
from .arguments import CorpusArguments
from .clips import Clips
from .model_card import RunDescription, write_model_card
from .output_folder import forget_earlier_run


def announce(
    clips: Clips,
    train_set: SpeechDataset | None,
    eval_set: SpeechDataset | None,
    data: CorpusArguments,
    args: GaudiTrainingArguments,
) -> bool:
    """Log the bucket plans. Returns whether the run goes on from here."""
    for phase, dataset in (("Training", train_set), ("Evaluation", eval_set)):
        if dataset is not None:
            plan = plan_dataset(dataset, args, training=dataset is train_set)
            logger.info("%s: %s", phase, plan.describe(dataset.sampling_rate))
    if eval_set is None and not args.do_train:
        logger.warning("The corpus has no held-out test or validation split, so this run is not evaluated.")
    if data.preprocessing_only:
        clips.report(Path(args.output_dir) if args.should_save else None)
    return not data.preprocessing_only


def run(trainer: BucketedTrainer, clips: Clips, description: RunDescription) -> dict[str, float]:
    """Train and evaluate on whichever datasets `trainer` has. Returns the metrics that all_results.json also holds."""
    args, output = trainer.args, Path(trainer.args.output_dir)
    clips.report(output if args.should_save else None)
    trainer.on_bad_clip = partial(clips.report_late, output)
    metrics: dict[str, float] = {}
    if trainer.train_dataset is not None:
        if not args.resume_from_checkpoint and args.should_save:
            forget_earlier_run(output, keep=Path(description.base_model))
        metrics |= trainer.train(args.resume_from_checkpoint).metrics | {"train_samples": len(trainer.train_dataset)}
        with explained_if_unwritable(output):
            _save_model(trainer, output)
            trainer.save_metrics("train", metrics)
            trainer.save_state()
    history = list(trainer.state.log_history)
    if trainer.eval_dataset is not None:
        scores = trainer.evaluate() | {"eval_samples": len(trainer.eval_dataset)}
        trainer.save_metrics("eval", scores)
        metrics |= scores
    if trainer.train_dataset is not None and args.should_save:
        write_model_card(output, description, trainer, history, metrics)
    return metrics


def _save_model(trainer: BucketedTrainer, output: Path) -> None:
    """A plain transformers checkpoint. After LoRA it has the merged weights, and peft's own files are in adapter/."""
    if not hasattr(trainer.model, "merge_and_unload"):
        trainer.save_model()
    elif trainer.args.should_save:
        trainer.model.save_pretrained(output / "adapter")
        merged = copy.deepcopy(trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False))
        for part in (merged.cpu().merge_and_unload(), trainer.processing_class, trainer.gaudi_config):
            part.save_pretrained(output)
    if trainer.args.should_save and hasattr(trainer.processing_class, "feature_extractor"):
        trainer.processing_class.feature_extractor.save_pretrained(output)  # transformers 4 reads only its own file.
