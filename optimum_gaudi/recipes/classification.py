"""Fine-tuning a classifier of clips, with the flags of optimum-habana's example."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoModelForAudioClassification, set_seed

from ..checkpoints import Checkpoint
from ..data.batching.loading import SpeechDataset
from ..data.corpora.corpus import Corpus, ReadOptions
from ..data.corpora.screening import MAX_TRAINING_SECONDS, Finding
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger
from ..training.arguments import GaudiTrainingArguments
from ..training.classification import ClassifierTrainer
from ..training.setup.fields import option
from .arguments import CorpusArguments
from .clips import Clips, screened, select_clips
from .lora import LoraArguments, with_lora
from .model_card import RunDescription
from .output_folder import check_output_folder
from .run import announce, run

TRAINING_DEFAULTS = {"logging_steps": 25, "metric_for_best_model": "accuracy"}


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
        for name in ("layerdrop", "mask_time_prob"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise UsageError(f"--{name} is {getattr(self, name)}. Give a probability from 0 to 1.")


@dataclass
class DataArguments(CorpusArguments):
    dataset_name: str | None = option(None, "A corpus folder, a manifest, or a name on the Hub.")  # type: ignore[assignment]
    train_file: str | None = option(None, "A manifest to train on, in place of --dataset_name.")
    eval_file: str | None = option(None, "A manifest to evaluate on, in place of --dataset_name.")
    label_column_name: str | None = option(None, "Default: label, class or category; without a manifest, the folder.")
    max_length_seconds: float = option(20.0, "Longer clips are cropped: at random in training, else to their start.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.source is None) == (self.train_file is None and self.eval_file is None):
            raise UsageError("Name the corpus once: with --dataset_name, or with --train_file and --eval_file.")
        if not 0 < self.max_length_seconds <= MAX_TRAINING_SECONDS:
            raise UsageError(
                f"--max_length_seconds is {self.max_length_seconds}. Choose up to {MAX_TRAINING_SECONDS:g}."
            )


ARGUMENTS = (ModelArguments, DataArguments, GaudiTrainingArguments)


def train(model_args: ModelArguments, data_args: DataArguments, args: GaudiTrainingArguments) -> dict[str, float]:
    check_output_folder(Path(args.output_dir), args.overwrite_output_dir, args.resume_from_checkpoint)
    options = data_args.read_options(
        needs="label", label_column=data_args.label_column_name, cache_dir=model_args.cache_dir
    )
    clips = _select(data_args, options, args)

    set_seed(args.seed)
    checkpoint = Checkpoint(
        model_args.model_name_or_path, model_args.cache_dir, data_args.token, model_args.model_revision
    )
    model = _load_model(checkpoint, clips, model_args)
    extractor = checkpoint.or_else(model_args.feature_extractor_name).feature_extractor()
    rate, classes = extractor.sampling_rate, model.config.label2id
    frames = model.count_frames([int(min(clip.duration, data_args.max_length_seconds) * rate) for clip in clips.train])
    clips.leave_out(
        Finding(clip, "shorter than a frame") for clip, count in zip(clips.train, frames, strict=True) if not count
    )

    def dataset(part: list[Utterance]) -> SpeechDataset | None:
        labels = [[classes[clip.label]] for clip in part]
        return SpeechDataset(part, rate, extractor.do_normalize, labels, data_args.max_length_seconds) if part else None

    train_set, eval_set = dataset(clips.train), dataset(clips.evaluation)
    if not announce(clips, train_set, eval_set, data_args, args):
        return {}
    if model_args.lora_rank and model.config.use_weighted_layer_sum:
        raise UsageError("peft would neither train nor save a weighted layer sum. Drop it, or --lora_rank.")
    trainer = ClassifierTrainer(
        model=with_lora(model, model_args, ["projector", "classifier"], args.is_sharded),
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        processing_class=extractor,
    )
    corpus = data_args.train_file if data_args.source is None else data_args.source
    return run(trainer, clips, RunDescription("audio-classification", checkpoint.name, corpus))


def _select(data: DataArguments, options: ReadOptions, args: GaudiTrainingArguments) -> Clips:
    if data.source is not None:
        return select_clips(data, options, args, held_out=("validation", "test"))
    trains, evaluates = (
        args.do_train or not args.do_eval or args.eval_strategy != "no",
        args.do_eval or not args.do_train,
    )
    if (args.do_train and not data.train_file) or (args.do_eval and not data.eval_file):
        raise UsageError("--do_train needs --train_file, and --do_eval needs --eval_file. Add the one that is missing.")
    parts = [
        Corpus.open(Path(file), options).select()[:limit] if file and wanted else []
        for file, wanted, limit in (
            (data.train_file, trains, data.max_train_samples),
            (data.eval_file, evaluates, data.max_eval_samples),
        )
    ]
    return screened(parts[0], parts[1], data, options)


def _load_model(checkpoint: Checkpoint, clips: Clips, arguments: ModelArguments) -> Any:
    config = checkpoint.or_else(arguments.config_name).config()
    if config.is_encoder_decoder:
        raise UsageError(
            f"{checkpoint.name} is Whisper, whose classifier has no port. Choose one of the wav2vec2 family."
        )
    found = sorted(
        {clip.label or "" for clip in clips.train + clips.evaluation},
        key=lambda name: (name.isdecimal() and len(name), name),
    )
    has_head = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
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
    config.update(
        {name: value for name in ("layerdrop", "mask_time_prob") if (value := getattr(arguments, name)) is not None}
    )
    head = "the checkpoint's" if keeps_head else "new"
    logger.info("%d classes (%s); the head is %s.", config.num_labels, some_of(config.label2id), head)

    model, missing = checkpoint.model(
        AutoModelForAudioClassification, config, new_head=None if keeps_head else "classifier"
    )
    if "layer_weights" in missing:  # Some transformers releases leave it uninitialised.
        model.layer_weights.data.fill_(1 / len(model.layer_weights))
    if missing := [name for name in missing if not name.startswith(("projector.", "layer_weights"))]:
        logger.warning("Not in the checkpoint, so newly initialised: %s.", some_of(missing))
    if arguments.freeze_feature_encoder:
        model.freeze_feature_encoder()
    return model
