"""Contrastive pretraining of wav2vec2, from a checkpoint or from scratch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2ForPreTraining, set_seed

from ..adapter import adapt_model
from ..checkpoints import Checkpoint
from ..compat import unpartitioned
from ..data.batching.loading import SpeechDataset
from ..data.corpora.screening import MAX_TRAINING_SECONDS
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger
from ..training.arguments import GaudiTrainingArguments
from ..training.pretraining import PretrainingTrainer
from ..training.setup.fields import option
from .arguments import CorpusArguments
from .clips import out_of_bounds, select_clips
from .model_card import RunDescription
from .output_folder import check_output_folder
from .run import announce, run

# The optimizer of the wav2vec 2.0 paper.
TRAINING_DEFAULTS = {
    "logging_steps": 25,
    "metric_for_best_model": "contrastive_loss",
    "learning_rate": 5e-4,
    "warmup_ratio": 0.08,
    "adam_beta2": 0.98,
    "adam_epsilon": 1e-6,
    "weight_decay": 0.01,
}
_CONFIG_FLAGS = ("mask_time_prob", "mask_time_length", "num_negatives", "diversity_loss_weight")


@dataclass
class ModelArguments:
    model_name_or_path: str | None = option(None, "Go on from this checkpoint.")
    config_name: str | None = option(
        None, "Start from scratch with this config: a file, a folder or a name on the Hub."
    )
    cache_dir: str | None = option(None, "Where to keep downloads.")
    mask_time_prob: float = option(0.65, "About this share of frames is masked, less where spans overlap.")
    mask_time_length: int = option(10, "Frames per masked span.")
    num_negatives: int | None = option(None, "Distractors per masked frame. Default: the config's.")
    diversity_loss_weight: float | None = option(None, "The reward for using many codes. Default: the config's.")
    max_gumbel_temperature: float = option(2.0, "The quantiser's temperature at the start.")
    min_gumbel_temperature: float = option(0.5, "The lowest that it gets.")
    gumbel_temperature_decay: float = option(0.999995, "Its factor per step.")

    def __post_init__(self) -> None:
        if (self.model_name_or_path is None) == (self.config_name is None):
            raise UsageError(
                "Give either --model_name_or_path to go on from a checkpoint, or --config_name to start anew."
            )
        for name in ("mask_time_prob", "gumbel_temperature_decay"):
            if not 0 < getattr(self, name) <= 1:
                raise UsageError(f"--{name} is {getattr(self, name)}. Give a value above 0, up to 1.")
        for name in ("mask_time_length", "num_negatives", "min_gumbel_temperature"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise UsageError(f"--{name} is {value}. Give a positive value.")

    def temperature_at(self, step: int) -> float:
        return max(self.max_gumbel_temperature * self.gumbel_temperature_decay**step, self.min_gumbel_temperature)


@dataclass
class DataArguments(CorpusArguments):
    max_duration_in_seconds: float = option(15.0, "Longer recordings are cut into equal pieces of at most this length.")
    min_duration_in_seconds: float = option(1.0, "Leave shorter clips out of training.")
    validation_split_percentage: float = option(1.0, "Hold out this share of the clips, if no split is held out.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0.1 <= self.max_duration_in_seconds <= MAX_TRAINING_SECONDS:
            raise UsageError(f"--max_duration_in_seconds is out of range. Choose from 0.1 to {MAX_TRAINING_SECONDS:g}.")
        if not 0 <= self.validation_split_percentage <= 50:
            raise UsageError("--validation_split_percentage is out of range. Choose from 0 to 50.")


ARGUMENTS = (ModelArguments, DataArguments, GaudiTrainingArguments)


def train(model_args: ModelArguments, data_args: DataArguments, args: GaudiTrainingArguments) -> dict[str, float]:
    check_output_folder(Path(args.output_dir), args.overwrite_output_dir, args.resume_from_checkpoint)
    share = data_args.validation_split_percentage / 100
    options = data_args.read_options(needs=None, cache_dir=model_args.cache_dir)
    clips = select_clips(data_args, options, args, held_out=("validation", "test"), may_lack_held_out=share > 0)
    clips.leave_out(out_of_bounds(clips.train, data_args.min_duration_in_seconds, float("inf")))
    if share and not clips.evaluation and len(clips.train) > 1 and (args.do_eval or not args.do_train):
        count = max(round(share * len(clips.train)), 1)
        clips.train, clips.evaluation = clips.train[:-count], clips.train[-count:]
        logger.info("The corpus has no held-out split, so its last %d clips are held out.", count)

    set_seed(args.seed)
    name = model_args.model_name_or_path or model_args.config_name or ""
    model, extractor = _load_model(Checkpoint(name, model_args.cache_dir, data_args.token), model_args)

    def dataset(part: list[Utterance]) -> SpeechDataset | None:
        pieces = [piece for clip in part for piece in _pieces(clip, data_args.max_duration_in_seconds)]
        return SpeechDataset(pieces, extractor.sampling_rate, extractor.do_normalize) if part else None

    train_set, eval_set = dataset(clips.train), dataset(clips.evaluation)
    if not announce(clips, train_set, eval_set, data_args, args):
        return {}
    trainer = PretrainingTrainer(
        model=model,
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        processing_class=extractor,
        temperature=model_args.temperature_at,
    )
    return run(trainer, clips, RunDescription(None, name, data_args.source))


def _pieces(clip: Utterance, longest: float) -> list[Utterance]:
    count = int(-(-clip.duration // longest))
    return (
        [clip]
        if count <= 1
        else [clip.segment(index * clip.duration / count, clip.duration / count) for index in range(count)]
    )


def _load_model(checkpoint: Checkpoint, arguments: ModelArguments) -> tuple[Any, Any]:
    config = checkpoint.config()
    if config.model_type != "wav2vec2":
        raise UsageError(
            f"{checkpoint.name} is a {config.model_type} model, whose own task has no port. Choose wav2vec2."
        )
    config.update({name: value for name in _CONFIG_FLAGS if (value := getattr(arguments, name)) is not None})
    config.apply_spec_augment = True
    if arguments.config_name is not None:
        with unpartitioned():
            model = adapt_model(Wav2Vec2ForPreTraining(config))
        return model, Wav2Vec2FeatureExtractor(return_attention_mask=config.feat_extract_norm == "layer")
    model, missing = checkpoint.model(Wav2Vec2ForPreTraining, config)
    if missing:
        logger.warning("Not in the checkpoint, so newly initialised: %s.", some_of(missing))
    return model, checkpoint.feature_extractor()
