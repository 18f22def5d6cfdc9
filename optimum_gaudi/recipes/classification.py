"""Fine-tuning a classifier of clips, with the flags of optimum-habana's example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import Tensor

from ..checkpoints import Checkpoint, check_new_weights
from ..data.batching.loading import SpeechDataset
from ..data.corpora.corpus import Corpus, ReadOptions
from ..data.corpora.screening import MAX_TRAINING_SECONDS, Finding
from ..data.utterance import Utterance
from ..errors import UsageError, check_probabilities, some_of
from ..log import logger
from ..training.arguments import GaudiTrainingArguments
from ..training.setup.fields import option
from .arguments import CORPUS_HELP, REPEATABLE, CorpusArguments
from .augmenting import AugmentationArguments
from .clips import Clips
from .lora import LoraArguments
from .masking import spare_short_clips
from .recipe import Labels, Recipe
from .selection import screen, select_clips


@dataclass
class ModelArguments(LoraArguments):
    model_name_or_path: str = option("facebook/wav2vec2-base", "A checkpoint folder, or a name on the Hub.")
    config_name: str | None = option(None, "Take the config from here instead.")
    feature_extractor_name: str | None = option(None, "Take the feature extractor from here instead.")
    cache_dir: str | None = option(None, "Where to keep downloads.")
    model_revision: str = option("main", "A branch, tag or commit on the Hub.")
    freeze_feature_encoder: bool = option(True, "Leave the convolutional feature encoder as it is.")
    attention_mask: bool = option(True, "No effect: lengths are always passed, and padding changes nothing.")
    ignore_mismatched_sizes: bool = option(False, "No effect: other classes always get a new head.")
    use_weighted_layer_sum: bool = option(False, "Classify a learnt sum of all layers, not the last.")
    layerdrop: float | None = option(None, "Probability of dropping a layer. Default: the checkpoint's.")
    mask_time_prob: float | None = option(None, "SpecAugment's share of frames. Default: the checkpoint's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probabilities(self, "layerdrop", "mask_time_prob")


@dataclass
class DataArguments(CorpusArguments, AugmentationArguments):
    dataset_name: str | None = option(None, CORPUS_HELP, **REPEATABLE)  # type: ignore[assignment]
    train_file: str | None = option(None, "A manifest to train on, in place of --dataset_name.")
    eval_file: str | None = option(None, "A manifest to evaluate on, in place of --dataset_name.")
    label_column_name: str | None = option(None, "Default: label, class or category; without a manifest, the folder.")
    max_length_seconds: float = option(20.0, "Longer clips are cropped: at random in training, else to their start.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_augmentation()
        if (not self.sources) == (self.train_file is None and self.eval_file is None):
            raise UsageError("Name the corpus once: with --dataset_name, or with --train_file and --eval_file.")
        if not 0 < self.max_length_seconds <= MAX_TRAINING_SECONDS:
            raise UsageError(
                f"--max_length_seconds is {self.max_length_seconds}. Choose up to {MAX_TRAINING_SECONDS:g}."
            )

    def read_options(self, **more: Any) -> ReadOptions:
        return super().read_options(needs="label", label_column=self.label_column_name, **more)


class ClassificationRecipe(Recipe):
    arguments = (ModelArguments, DataArguments, GaudiTrainingArguments)
    defaults = MappingProxyType({"logging_steps": 25, "metric_for_best_model": "accuracy"})
    metric_names = ("accuracy",)
    pipeline = "audio-classification"

    def select(self) -> Clips:
        data, args = self.data_args, self.args
        if data.sources:
            return select_clips(self.corpora, data, self.options, args, self.rules, held_out=("validation", "test"))
        if data.streaming or data.validation_split_percentage:
            raise UsageError(
                "--streaming and --validation_split_percentage are for --dataset_name. Name the corpus so."
            )
        if (args.do_train and not data.train_file) or (args.do_eval and not data.eval_file):
            raise UsageError("--do_train needs --train_file, and --do_eval needs --eval_file. Add the missing one.")
        train, evaluation = [], []
        if data.train_file and (args.do_train or not args.do_eval or args.eval_strategy != "no"):
            train = self._all_of(data.train_file)
        if data.eval_file and (args.do_eval or not args.do_train):
            evaluation = self._all_of(data.eval_file)
        is_held_out = data.eval_file != data.train_file
        name = Path(data.eval_file or "").name + ("" if is_held_out else ", which was trained on")
        clips = Clips(train, evaluation, rules=self.rules, evaluation_split=name, validation_split=name)
        held_out = evaluation if self.rules > 1 else evaluation[: data.max_eval_samples]
        screen(clips, held_out if is_held_out else (), data, self.options)
        return clips

    def _all_of(self, file: str) -> list[Utterance]:
        clips = (corpus := Corpus.open(Path(file), self.options)).select()
        corpus.report(whole=True)
        return clips

    def build(self, clips: Clips) -> None:
        self.model = _load_model(self.checkpoint, clips, self.model_args)
        if self.model_args.lora_rank and self.model.config.use_weighted_layer_sum:
            raise UsageError("peft would neither train nor save a weighted layer sum. Drop it, or --lora_rank.")
        self.frontend = self.checkpoint.or_else(self.model_args.feature_extractor_name).frontend(self.model.config)
        self.processor = self.frontend.extractor
        self.limit(clips)
        spare_short_clips(self.model.config, clips, self.frontend)

    def limit(self, clips: Clips) -> None:
        longest = self.data_args.max_length_seconds
        samples = [int(min(clip.duration, longest) * self.frontend.sampling_rate) for clip in clips.train]
        frames = zip(clips.train, self.frontend.count_frames(samples), strict=True)
        clips.leave_out(Finding(clip, "shorter than a frame") for clip, count in frames if not count)

    def leave_out_unspelled(self, clips: Clips) -> None:
        unknown = (clip for clip in clips.train if clip.label not in self.model.config.label2id)
        findings = (Finding(clip, "of a class that the sample lacks", f"It is {clip.label!r}.") for clip in unknown)
        clips.leave_out_unasked(findings, "Give the shards manifests, or shuffle them.")

    def most_labels(self) -> float:
        return 1

    def longest_seconds(self) -> float:
        return self.data_args.max_length_seconds

    def label(self, clips: Sequence[Utterance]) -> Labels:
        return [[self.model.config.label2id[clip.label]] for clip in clips]

    def dataset(self, clips: list[Utterance], labels: Labels) -> SpeechDataset:
        return SpeechDataset(clips, self.frontend, labels, self.data_args.max_length_seconds)

    def read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[int]:
        return (outputs[0] if isinstance(outputs, tuple) else outputs).argmax(-1).tolist()

    def score(self, dataset: SpeechDataset, results: list[int]) -> dict[str, float]:
        right = sum(labels[0] == result for labels, result in zip(dataset.labels or (), results, strict=True))
        return {"accuracy": right / len(results)}


RECIPE = ClassificationRecipe


def _load_model(checkpoint: Checkpoint, clips: Clips, arguments: ModelArguments) -> Any:
    config = checkpoint.or_else(arguments.config_name).config("classification")
    found = sorted(
        {clip.label or "" for clip in clips.everything},
        key=lambda name: (name.isdecimal() and len(name), name),
    )
    has_head = checkpoint.port(config).has_head(config, "classification")
    keeps_head = has_head and set(found) <= set(config.id2label.values())
    if not keeps_head:
        if not clips.train:
            raise UsageError(f"{checkpoint.name} has no trained head for the classes {some_of(found)}. Add --do_train.")
        if len(found) < 2:
            raise UsageError(f"Every clip has the class {found[0]!r}. Name another column with --label_column_name.")
        config.id2label = dict(enumerate(found))
    if untaught := set(found) - {clip.label for clip in clips.train} if clips.train else None:
        logger.warning("No training clip has the classes %s.", some_of(sorted(untaught)))
    config.label2id = {name: id for id, name in config.id2label.items()}
    config.use_weighted_layer_sum |= arguments.use_weighted_layer_sum
    given = {name: value for name in ("layerdrop", "mask_time_prob") if (value := getattr(arguments, name)) is not None}
    checkpoint.port(config).head("classification").configure(config, given)
    head = "the checkpoint's" if keeps_head else "new"
    logger.info("%d classes (%s); the head is %s.", config.num_labels, some_of(config.label2id), head)

    model, missing = checkpoint.model("classification", config, new_head=not keeps_head)
    if "layer_weights" in missing:  # Some transformers releases leave it uninitialised.
        model.layer_weights.data.fill_(1 / len(model.layer_weights))
    head_names = (*model.head_layers, "layer_weights")
    check_new_weights(checkpoint, model, [name for name in missing if not name.startswith(head_names)])
    if arguments.freeze_feature_encoder:
        model.freeze_feature_encoder()
    return model
