"""The skeleton of every training command: select clips, build, label, plan, train, save, evaluate and report."""

import copy
import math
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
from ..data.text.scoring import error_rates
from ..data.utterance import Utterance
from ..files import check_writable_folder, sole_writer
from ..log import logger
from ..models.frontend import Frontend
from ..training.batches.planned import by_corpus, plan_dataset
from ..training.batches.task import Task
from ..training.checkpoints.store import checkpoints_in, explained_if_unwritable, record_to_resume
from ..training.trainer import GaudiTrainer, trainer_for
from .augmenting import AugmentationArguments
from .clips import RULES, Clips
from .corpora import open_corpora
from .limits import ORDINARY_SECONDS
from .lora import with_lora
from .model_card import write_model_card
from .output_folder import check_output_folder, forget_earlier_run
from .selection import select_clips
from .streaming import mixture_of

Labels = Sequence[Sequence[int]]
_SAMPLES_SHOWN, _RULES_KEY = 3, "rules for clips"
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
    model: Any
    processor: Any
    frontend: Frontend

    def __init__(self, model_args: Any, data_args: Any, args: Any) -> None:
        self.model_args, self.data_args, self.args, self.output = model_args, data_args, args, Path(args.output_dir)
        name, revision = model_args.model_name_or_path, getattr(model_args, "model_revision", None)
        self.checkpoint = Checkpoint(name or model_args.config_name, model_args.cache_dir, data_args.token, revision)
        self.options = data_args.read_options(cache_dir=model_args.cache_dir)

    @cached_property
    def corpora(self) -> dict[str, Corpus]:
        with self.args.main_process_first(desc="reading the corpus"):  # One download, not one per rank.
            return open_corpora(self.data_args, self.options)

    @cached_property
    def rules(self) -> int:
        """The version of the rules for clips: that of the run which is resumed, if this package began it."""
        record = record_to_resume(self.output, self.args.resume_from_checkpoint)
        if (rules := record.get("flags", {}).get(_RULES_KEY, 1) if record else RULES) < RULES:
            logger.info("An earlier release began this run, so it keeps that release's choice of clips and splits.")
        return rules

    def select(self) -> Clips:
        return select_clips(self.corpora, self.data_args, self.options, self.args, self.rules)

    def limit(self, clips: Clips) -> None:
        """Leave out the clips whose length does not suit `frontend` or the flags."""

    def longest_seconds(self) -> float:
        """Of a clip that `limit` leaves."""
        return self.data_args.max_duration_in_seconds or ORDINARY_SECONDS

    def most_labels(self) -> float:
        return math.inf

    def leave_out_unspelled(self, clips: Clips) -> None:
        """After `build`: the training clips that the model has no labels for."""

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

    def leave_out_misfits(self, clips: Clips, labels: Mapping[int, Sequence[int]]) -> None:
        """`labels` are by each clip's `id()`."""
        clips.leave_out(self.misfits(clips.train, [labels[id(clip)] for clip in clips.train], self.frontend))

    def suits(self, dataset: SpeechDataset, speed: float) -> Sequence[bool]:
        """Whether each clip can still be learnt when it is played so fast."""
        return [count > 0 for count in dataset.frames_at(speed)]

    def dataset(self, clips: list[Utterance], labels: Labels) -> SpeechDataset:
        return SpeechDataset(clips, self.frontend, labels)

    def training_set(self, clips: list[Utterance], labels: Labels) -> SpeechDataset:
        dataset = replace(self.dataset(clips, labels), whole_only=self.options.needs == "text")
        if not self._augments:
            return dataset
        return replace(dataset, augmentation=self.data_args.augmentation(len(clips), partial(self.suits, dataset)))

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
        flags[_RULES_KEY] = self.rules
        if self.args.follows_evaluation:  # Scores of two splits cannot be ranked together.
            flags["the validation split"] = self._clips.validation_split
        return flags | (self.data_args.augmentation_flags() if self._augments else {})

    @property
    def _augments(self) -> bool:
        return isinstance(self.data_args, AugmentationArguments)

    def on_bad_clip(self, clip: Any, problem: str) -> None:
        self._clips.report_late(self.output, clip, problem)

    def on_left_out(self, findings: Sequence[Finding]) -> None:
        self._clips.report_streamed(self.output, findings)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Mapping[str, float], **kwargs: Any) -> None:
        if not (prefix := next((each for each in ("test", "eval") if f"{each}_loss" in metrics), None)):
            return  # Those of one corpus.
        split = self._clips.evaluation_split if prefix == "test" else self._clips.validation_split
        scores = ", ".join(f"{name} {metrics[f'{prefix}_{name}']:.4g}" for name in (*self.metric_names, "loss"))
        logger.info("After step %d, on the split %s: %s.", state.global_step, split, scores)
        for corpus in self.corpora if self.data_args.sources else ():
            own = {name: metrics.get(f"{prefix}_{corpus}_{name}") for name in self.metric_names}
            if None not in own.values():
                logger.info("On %s alone: %s.", corpus, ", ".join(f"{name} {own[name]:.4g}" for name in own))

    def run(self) -> dict[str, Any]:
        """Train and evaluate as the arguments say. Returns the metrics that all_results.json also holds."""
        check_writable_folder(self.output, "--output_dir")
        with sole_writer(self.output / ".lock", self.output) if self.args.process_index == 0 else nullcontext():
            return self._run()

    def _run(self) -> dict[str, Any]:
        args = self.args
        check_output_folder(self.output, args.overwrite_output_dir, args.resume_from_checkpoint)
        self._clips = self.select()
        set_seed(args.seed)
        self.build(self._clips)
        if not self.frontend.has_fixed_window and self._clips.train:
            self.frontend.extractor.return_attention_mask = True  # As in training, so that stock pads as we did.
        train_set, eval_set, validation_set = self._datasets(self._clips)
        mixture, trainer = train_set and mixture_of(self, self._clips, train_set), None
        for phase, dataset in (
            ("Training", not mixture and train_set),
            ("Evaluation", eval_set),
            ("Validation", validation_set),
        ):
            if dataset:
                plan = plan_dataset(dataset, args, training=dataset is train_set)
                logger.info("%s: %s", phase, plan.describe(dataset.sampling_rate))
        if not self.data_args.preprocessing_only:
            model = with_lora(self.model, self.model_args, args.is_sharded)
            datasets = {"train_dataset": train_set, "eval_dataset": validation_set or eval_set}
            trainer = trainer_for(self, args, mixture or None, model=model, processing_class=self.processor, **datasets)
        goes_on = bool(mixture and record_to_resume(self.output, args.resume_from_checkpoint))
        self._clips.report(self.output if args.should_save else None, goes_on)
        self._clip_count = round(sum(x.count or 0 for x in mixture.sources)) if mixture else len(train_set or ())
        return {} if trainer is None else self._train_and_evaluate(trainer, eval_set)

    def _datasets(self, clips: Clips) -> list[SpeechDataset | None]:
        everything = clips.everything
        labels = dict(zip(map(id, everything), self.label(everything), strict=True))
        self.leave_out_misfits(clips, labels)
        makers = (self.training_set, clips.train), (self.dataset, clips.evaluation), (self.dataset, clips.validation)
        datasets = [make(part, [labels[id(clip)] for clip in part]) if part else None for make, part in makers]
        if datasets[0] and datasets[0].augmentation:
            datasets[0].augmentation.report()
        if not clips.evaluation and not self.args.do_train:
            logger.warning(
                "The corpus has no held-out test or validation split, so this run is not evaluated. "
                "To hold some of it out, add --validation_split_percentage 5."
            )
        return datasets

    def _train_and_evaluate(self, trainer: GaudiTrainer, eval_set: SpeechDataset | None) -> dict[str, Any]:
        args, output, clips, metrics = self.args, self.output, self._clips, dict[str, Any]()
        if trainer.train_dataset is not None:
            if not args.resume_from_checkpoint and args.should_save:
                forget_earlier_run(output, keep=Path(self.checkpoint.name))
            metrics |= trainer.train(args.resume_from_checkpoint).metrics
            metrics["train_samples"] = self._clip_count
            with explained_if_unwritable(output):
                _save_model(self, trainer, output)
                trainer.save_metrics("train", metrics)
                trainer.save_state()
        history = list(trainer.state.log_history)
        if eval_set is not None:
            # Under another prefix, so that no log or curve takes it for one more score on validation.
            prefix = "test" if clips.validation else "eval"
            scores = trainer.evaluate(eval_set, metric_key_prefix=prefix)
            scores = {name.replace(f"{prefix}_", "eval_", 1): value for name, value in scores.items()}
            for name, own in ({} if self.scores_each_clip else by_corpus(eval_set, range(len(eval_set)))).items():
                alone = trainer.evaluate(eval_set.subset(own), metric_key_prefix=f"eval_{name}")
                scores |= {key: alone[key] for key in (f"eval_{name}_{each}" for each in self.metric_names)}
            scores["eval_split"] = clips.evaluation_split
            if trainer.train_dataset is not None and args.eval_strategy != "no":
                scores["validation_split"] = clips.validation_split
            trainer.save_metrics("eval", scores)
            metrics |= scores
        if trainer.train_dataset is not None and args.should_save:
            write_model_card(self, trainer, history, metrics)
        return metrics


def score_transcripts(dataset: SpeechDataset, texts: list[str], ignored: str, language: str | None) -> dict[str, float]:
    """WER and CER against the corpus's own text. A few evenly spaced clips go to the log."""
    clips: Any = dataset.clips
    for index in range(len(texts))[:: -(-len(texts) // _SAMPLES_SHOWN)]:
        logger.info("Sample %s: reference %r, hypothesis %r", clips[index].id, clips[index].text, texts[index])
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
