"""Fine-tuning Whisper, with the flags of optimum-habana's example."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSpeechSeq2Seq, Seq2SeqTrainer, WhisperProcessor, set_seed

from ..checkpoints import Checkpoint
from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import load
from ..data.batching.features import MelDataset
from ..data.corpora.screening import Finding
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger
from ..models.whisper.prompts import DETECT, prompt_for
from ..training.seq2seq import GaudiSeq2SeqTrainingArguments, WhisperTrainer
from ..training.setup.fields import option
from .arguments import TranscribedCorpusArguments
from .clips import limit_durations, select_clips
from .lora import LoraArguments, with_lora
from .model_card import RunDescription
from .output_folder import check_output_folder
from .run import announce, run

TRAINING_DEFAULTS = {"logging_steps": 25, "metric_for_best_model": "wer", "learning_rate": 1e-5}
_CLIPS_FOR_DETECTION = 8


@dataclass
class ModelArguments(LoraArguments):
    model_name_or_path: str = option("openai/whisper-small", "A Whisper checkpoint's folder, or its name on the Hub.")
    config_name: str | None = option(None, "Take the config from here instead.")
    tokenizer_name: str | None = option(None, "Take the tokenizer from here instead.")
    feature_extractor_name: str | None = option(None, "Take the feature extractor from here instead.")
    cache_dir: str | None = option(None, "Where to keep downloads.")
    use_fast_tokenizer: bool = option(True, "No effect: both kinds give the same tokens.")
    model_revision: str = option("main", "A branch, tag or commit on the Hub.")
    freeze_feature_encoder: bool = option(False, "Leave the encoder's two convolutions as they are.")
    freeze_encoder: bool = option(False, "Leave the whole encoder as it is.")
    forced_decoder_ids: list[str] | None = option(None, "Refused: use --language and --task.")
    suppress_tokens: list[int] | None = option(None, "Token ids that are never generated. Default: the checkpoint's.")
    apply_spec_augment: bool = option(False, "Mask spans of the features in training, as the config says.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.forced_decoder_ids is not None:
            raise UsageError("--forced_decoder_ids would not reach the labels. Use --language and --task.")


@dataclass
class DataArguments(TranscribedCorpusArguments):
    max_duration_in_seconds: float = option(30.0, "Leave longer clips out of training.")
    do_lower_case: bool = option(True, "Train on lower-cased text.")
    language: str | None = option(None, "The corpus's language. Default: the checkpoint's, else detected.")
    task: str = option(
        "transcribe", "translate, if the text is English and the speech is not.", choices=["transcribe", "translate"]
    )
    label_features_max_length: int | None = option(None, "No effect: labels are padded to --max_graphs lengths.")


ARGUMENTS = (ModelArguments, DataArguments, GaudiSeq2SeqTrainingArguments)


def train(
    model_args: ModelArguments, data_args: DataArguments, args: GaudiSeq2SeqTrainingArguments
) -> dict[str, float]:
    check_output_folder(Path(args.output_dir), args.overwrite_output_dir, args.resume_from_checkpoint)
    clips = select_clips(data_args, data_args.read_options(cache_dir=model_args.cache_dir), args)
    set_seed(args.seed)
    checkpoint = Checkpoint(
        model_args.model_name_or_path, model_args.cache_dir, data_args.token, model_args.model_revision
    )
    model = _load_model(checkpoint, model_args)
    if args.generation_config is not None:
        model.generation_config = Seq2SeqTrainer.load_generation_config(args.generation_config)
    extractor = checkpoint.or_else(model_args.feature_extractor_name).feature_extractor()
    tokenizer = checkpoint.or_else(model_args.tokenizer_name).tokenizer()

    clips.leave_out(beyond_the_window(clips.train + clips.evaluation, extractor), of_evaluation_too=True)
    limit_durations(clips, data_args.min_duration_in_seconds, data_args.max_duration_in_seconds)
    _settle_prompt(model, extractor, clips.train or clips.evaluation, data_args)
    prefix = prompt_for(model.generation_config, None, None, False)[1:]
    everything = clips.train + clips.evaluation
    texts = [(clip.text or "").lower() if data_args.do_lower_case else clip.text or "" for clip in everything]
    encoded = encode_labels(tokenizer, texts, prefix)
    clips.leave_out(beyond_the_decoder(everything, encoded, model.config), of_evaluation_too=True)
    labels = dict(zip(map(id, everything), encoded, strict=True))

    def dataset(part: list[Utterance]) -> MelDataset | None:
        targets = [labels[id(clip)] for clip in part]
        return MelDataset(part, extractor.sampling_rate, False, targets, extractor=extractor) if part else None

    train_set, eval_set = dataset(clips.train), dataset(clips.evaluation)
    if not announce(clips, train_set, eval_set, data_args, args):
        return {}
    trainer = WhisperTrainer(
        model=with_lora(model, model_args, [], args.is_sharded),
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        processing_class=WhisperProcessor(feature_extractor=extractor, tokenizer=tokenizer),
    )
    return run(trainer, clips, RunDescription("automatic-speech-recognition", checkpoint.name, data_args.source))


def encode_labels(tokenizer: Any, texts: Sequence[str], prefix: Sequence[int]) -> list[list[int]]:
    """Whisper starts its text with a space, unless that would be a token by itself, which decoding suppresses."""
    space = tokenizer.encode(" ", add_special_tokens=False)
    encoded = tokenizer([f" {text}" for text in texts], add_special_tokens=False)["input_ids"]
    return [[*prefix, *ids[ids[:1] == space :], tokenizer.eos_token_id] for ids in encoded]


def beyond_the_window(clips: Sequence[Utterance], extractor: Any) -> Iterator[Finding]:
    """Stock cuts their audio short and keeps their whole text."""
    for clip in clips:
        if clip.duration > extractor.chunk_length:
            yield Finding(clip, f"longer than Whisper's {extractor.chunk_length} s", f"It is {clip.duration:.2f} s.")


def beyond_the_decoder(clips: Sequence[Utterance], labels: Sequence[Sequence[int]], config: Any) -> Iterator[Finding]:
    for clip, ids in zip(clips, labels, strict=True):
        if len(ids) > (limit := config.max_target_positions):
            yield Finding(clip, f"with more than Whisper's {limit} tokens", f"It has {len(ids)}.")


def _load_model(checkpoint: Checkpoint, arguments: ModelArguments) -> Any:
    config = checkpoint.or_else(arguments.config_name).config()
    if config.model_type != "whisper":
        raise UsageError(f"{checkpoint.name} is a {config.model_type} model, not Whisper. Use optimum-gaudi finetune.")
    config.apply_spec_augment = arguments.apply_spec_augment
    model, missing = checkpoint.model(AutoModelForSpeechSeq2Seq, config)
    if missing:
        logger.warning("Not in the checkpoint, so newly initialised: %s.", some_of(missing))
    if arguments.suppress_tokens is not None:
        model.generation_config.suppress_tokens = arguments.suppress_tokens
    encoder = model.model.encoder
    frozen = (
        [encoder] if arguments.freeze_encoder else [encoder.conv1, encoder.conv2] * arguments.freeze_feature_encoder
    )
    for module in (encoder.embed_positions, *frozen):  # Loading may unfreeze the sinusoids.
        module.requires_grad_(False)
    return model


def _settle_prompt(model: Any, extractor: Any, clips: Sequence[Utterance], data: DataArguments) -> None:
    """Write the language and task into the generation config, so that labels and decoding agree on them."""
    config = model.generation_config
    if not getattr(config, "lang_to_id", None) or not getattr(config, "is_multilingual", True):
        if (data.language or "en").lower() not in ("en", "english") or data.task != "transcribe":
            raise UsageError("This checkpoint only transcribes English. Choose a multilingual one.")
        return
    config.language, config.task = data.language or getattr(config, "language", None), data.task
    config.forced_decoder_ids = None
    if DETECT in prompt_for(config, None, None, False):
        config.language = _detect_language(model, extractor, clips[:: -(-len(clips) // _CLIPS_FOR_DETECTION)])
        logger.warning("No --language was given. The corpus sounds like %r, so that is used.", config.language)


@torch.no_grad()
def _detect_language(model: Any, extractor: Any, clips: Sequence[Utterance]) -> str:
    names, votes = {token: name for name, token in model.generation_config.lang_to_id.items()}, Counter[str]()
    for clip in clips:
        with suppress(AudioError):  # Training reports it.
            audio = load(clip, extractor.sampling_rate)
            features = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
            votes[names[int(model.detect_language(features))].strip("<|>")] += 1
    if 2 * max(votes.values(), default=0) <= votes.total():
        raise UsageError(f"The corpus's language is unclear ({some_of(votes)}). Name it with --language.")
    return votes.most_common(1)[0][0]
