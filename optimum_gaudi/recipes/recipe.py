"""The skeleton of every training command: select clips, build, label, plan, train, save, evaluate and report."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..checkpoints import Checkpoint
from ..checkpoints.lora import BASE_WEIGHTS
from ..data.batching.loading import SpeechDataset
from ..data.corpora.corpus import Corpus
from ..data.corpora.screening import Finding
from ..data.utterance import Utterance
from ..inference.jobs.writing import check_writable_folder, sole_writer
from ..inference.scoring import error_rates
from ..log import logger
from ..models.frontend import Frontend
from ..training.batches.planned import plan_dataset
from ..training.batches.task import Task
from ..training.checkpoints.store import checkpoints_in, explained_if_unwritable
from ..training.trainer import GaudiTrainer, trainer_for
from .augmenting import AugmentationArguments
from .clips import Clips, select_clips
from .lora import with_lora
from .model_card import write_model_card
from .output_folder import check_output_folder, forget_earlier_run

Labels = Sequence[Sequence[int]]
_SAMPLES_SHOWN = 3
# These decide which parameters there are and which of them train, so the optimizer's state belongs to them.
_STRUCTURE = (
    *("freeze_feature_encoder", "freeze_encoder", "lora_rank", "lora_target_modules", "target_language"),
    *("add_adapter", "adapter_attn_dim", "use_weighted_layer_sum"),
)


class Recipe(Task):
    """A definition gives the data below, and `build`, `label` and the task's `score`."""

    arguments: tuple[Any, Any, Any]
    """The dataclasses of its flags: model, data and training."""
    defaults: Mapping[str, Any]
    """Of the training flags."""
    left_open: Sequence[str] = ()
    """Flags that `finetune` sets to None, so that `build` chooses. The recipe's own command keeps their defaults."""
    pipeline: str | None = None
    """transformers' name for the one that runs the result."""
    screens_evaluation = False
    """Whether `misfits` cannot be evaluated either."""
    model: Any
    processor: Any
    frontend: Frontend

    def __init__(self, model_args: Any, data_args: Any, args: Any) -> None:
        self.model_args, self.data_args, self.args, self.output = model_args, data_args, args, Path(args.output_dir)
        name, revision = model_args.model_name_or_path, getattr(model_args, "model_revision", None)
        self.checkpoint = Checkpoint(name or model_args.config_name, model_args.cache_dir, data_args.token, revision)
        self.options = data_args.read_options(cache_dir=model_args.cache_dir)

    @cached_property
    def corpus(self) -> Corpus:
        with self.args.main_process_first(desc="reading the corpus"):  # One download, not one per rank.
            return Corpus.open(self.data_args.source, self.options)

    def select(self) -> Clips:
        return select_clips(self.corpus, self.data_args, self.options, self.args)

    def limit(self, clips: Clips) -> None:
        """Leave out the clips whose length does not suit `frontend` or the flags."""

    def build(self, clips: Clips) -> None:
        """Set `model`, `processor` and `frontend`. It may leave clips out."""
        raise NotImplementedError

    def label(self, clips: Sequence[Utterance]) -> Labels:
        return [()] * len(clips)

    @staticmethod
    def draft_labels(checkpoint: Checkpoint | None, clips: Sequence[Utterance]) -> Labels:
        """As long as those of `label`, and made without the weights."""
        return [()] * len(clips)

    @staticmethod
    def misfits(clips: Sequence[Utterance], labels: Labels, frontend: Frontend) -> Iterator[Finding]:
        """The clips that the model cannot learn from."""
        return iter(())

    def suits(self, dataset: SpeechDataset, speed: float) -> Sequence[bool]:
        """Whether each clip can still be learnt when it is played so fast."""
        return [count > 0 for count in dataset.frames_at(speed)]

    def dataset(self, clips: list[Utterance], labels: Labels) -> SpeechDataset:
        return SpeechDataset(clips, self.frontend, labels)

    def save_extras(self, folder: Path) -> None:
        """So that our commands load every folder that a run writes, on every release of transformers."""
        if hasattr(self.processor, "feature_extractor"):
            self.processor.feature_extractor.save_pretrained(folder)  # transformers 4 reads only its own file.
        if getattr(self.model_args, "lora_rank", 0):
            self.model.config.architectures = [type(self.model).__name__]
            self.model.config.save_pretrained(folder)
            if self.model.can_generate():
                self.model.generation_config.save_pretrained(folder)

    @cached_property
    def fixed_flags(self) -> dict[str, Any]:  # type: ignore[override]
        flags = {f"--{name}": vars(self.model_args)[name] for name in _STRUCTURE if name in vars(self.model_args)}
        base, own = Path(self.checkpoint.name).resolve(), (self.output, *checkpoints_in(self.output))
        # To resume from the run's own folder is to name no other base. LoRA, though, saves none of the base's weights.
        goes_on = self.args.resume_from_checkpoint and not flags.get("--lora_rank") and base in map(Path.resolve, own)
        if self.model_args.model_name_or_path and not goes_on:
            flags[BASE_WEIGHTS] = self.checkpoint.weights_digest()
        return flags | (self.data_args.augmentation_flags() if self._augments else {})

    @property
    def _augments(self) -> bool:
        return isinstance(self.data_args, AugmentationArguments)

    def on_bad_clip(self, clip: Any, problem: str) -> None:
        self._clips.report_late(self.output, clip, problem)

    def run(self) -> dict[str, float]:
        """Train and evaluate as the arguments say. Returns the metrics that all_results.json also holds."""
        check_writable_folder(self.output, "--output_dir")
        with sole_writer(self.output / ".lock", self.output) if self.args.process_index == 0 else nullcontext():
            return self._run()

    def _run(self) -> dict[str, float]:
        args = self.args
        check_output_folder(self.output, args.overwrite_output_dir, args.resume_from_checkpoint)
        self._clips = self.select()
        set_seed(args.seed)
        self.build(self._clips)
        if not self.frontend.has_fixed_window and self._clips.train:
            self.frontend.extractor.return_attention_mask = True  # As in training, so that stock pads as we did.
        train_set, eval_set = self._datasets(self._clips)
        trainer = None
        if not self.data_args.preprocessing_only:
            model = with_lora(self.model, self.model_args, args.is_sharded)
            datasets = {"train_dataset": train_set, "eval_dataset": eval_set}
            trainer = trainer_for(self, args, model=model, processing_class=self.processor, **datasets)
        self._clips.report(self.output if args.should_save else None)
        return {} if trainer is None else self._train_and_evaluate(trainer)

    def _datasets(self, clips: Clips) -> list[SpeechDataset | None]:
        everything = clips.train + clips.evaluation
        labels = dict(zip(map(id, everything), self.label(everything), strict=True))
        screened = everything if self.screens_evaluation else clips.train
        misfits = self.misfits(screened, [labels[id(clip)] for clip in screened], self.frontend)
        clips.leave_out(misfits, of_evaluation_too=self.screens_evaluation)
        datasets = []
        for phase, part in (("Training", clips.train), ("Evaluation", clips.evaluation)):
            dataset = self.dataset(part, [labels[id(clip)] for clip in part]) if part else None
            if dataset is not None and part is clips.train and self.options.needs == "text":
                dataset = replace(dataset, whole_only=True)
            if dataset is not None and part is clips.train and self._augments:
                augmentation = self.data_args.augmentation(len(part), partial(self.suits, dataset))
                dataset = replace(dataset, augmentation=augmentation)
            datasets.append(dataset)
            if dataset is not None:
                plan = plan_dataset(dataset, self.args, training=part is clips.train)
                logger.info("%s: %s", phase, plan.describe(dataset.sampling_rate))
        if not clips.evaluation and not self.args.do_train:
            logger.warning("The corpus has no held-out test or validation split, so this run is not evaluated.")
        return datasets

    def _train_and_evaluate(self, trainer: GaudiTrainer) -> dict[str, float]:
        args, output, metrics = self.args, self.output, dict[str, float]()
        if trainer.train_dataset is not None:
            if not args.resume_from_checkpoint and args.should_save:
                forget_earlier_run(output, keep=Path(self.checkpoint.name))
            metrics |= trainer.train(args.resume_from_checkpoint).metrics
            metrics["train_samples"] = len(trainer.train_dataset)
            with explained_if_unwritable(output):
                _save_model(self, trainer, output)
                trainer.save_metrics("train", metrics)
                trainer.save_state()
        history = list(trainer.state.log_history)
        if trainer.eval_dataset is not None:
            scores = trainer.evaluate() | {"eval_samples": len(trainer.eval_dataset)}
            trainer.save_metrics("eval", scores)
            metrics |= scores
        if trainer.train_dataset is not None and args.should_save:
            write_model_card(self, trainer, history, metrics)
        return metrics


def score_transcripts(dataset: SpeechDataset, texts: list[str], ignored: str, language: str | None) -> dict[str, float]:
    """WER and CER against the corpus's own text. A few evenly spaced clips go to the log."""
    clips: Any = dataset.clips
    for index in range(len(texts))[:: -(-len(texts) // _SAMPLES_SHOWN)]:
        logger.info("Sample %s: said %r, heard %r", clips[index].id, clips[index].text, texts[index])
    return error_rates(
        [clip.text or "" for clip in clips], texts, ignored, [clip.language or language for clip in clips]
    )


def _save_model(recipe: Recipe, trainer: GaudiTrainer, output: Path) -> None:
    """A plain transformers checkpoint. After LoRA it has the merged weights, and peft's own files are in adapter/."""
    if not hasattr(trainer.model, "merge_and_unload"):
        trainer.save_model()
    elif trainer.args.should_save:
        for part in (trainer.model, trainer.processing_class):
            part.save_pretrained(output / "adapter")
        merged = copy.deepcopy(trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False))
        for part in (merged.cpu().merge_and_unload(), trainer.processing_class, trainer.gaudi_config):
            part.save_pretrained(output)
        for folder in (output, output / "adapter"):
            recipe.save_extras(folder)
