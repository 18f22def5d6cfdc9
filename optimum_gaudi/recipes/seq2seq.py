"""Fine-tuning Whisper, with the flags of optimum-habana's example."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from transformers import Seq2SeqTrainer

from ..checkpoints import Checkpoint, warn_of_new_weights
from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import load
from ..data.batching.loading import FILLER, SpeechDataset
from ..data.corpora.screening import Finding
from ..data.text.casing import lower
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger
from ..models.frontend import Frontend
from ..models.whisper.prompts import DETECT, codes_of_rows, prompt_for, take_ids_from, takes_a_language
from ..training.seq2seq import GaudiSeq2SeqTrainingArguments
from ..training.setup.fields import option
from .arguments import TranscribedCorpusArguments
from .clips import Clips, limit_durations
from .lora import LoraArguments
from .recipe import Labels, Recipe, score_transcripts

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
    language: str | None = option(None, "Of every clip. Default: each row's, else the checkpoint's, else detected.")
    task: str = option(
        "transcribe", "translate, if the text is English and the speech is not.", choices=["transcribe", "translate"]
    )
    label_features_max_length: int | None = option(None, "No effect: labels are padded to --max_graphs lengths.")


class Seq2SeqRecipe(Recipe):
    arguments = (ModelArguments, DataArguments, GaudiSeq2SeqTrainingArguments)
    defaults = MappingProxyType({"logging_steps": 25, "metric_for_best_model": "wer", "learning_rate": 1e-5})
    metric_names = ("wer", "cer")
    pipeline = "automatic-speech-recognition"
    screens_evaluation = True

    def build(self, clips: Clips) -> None:
        self.model = _load_model(self.checkpoint, self.model_args)
        if self.args.generation_config is not None:
            self.model.generation_config = Seq2SeqTrainer.load_generation_config(self.args.generation_config)
        self.frontend = self.checkpoint.or_else(self.model_args.feature_extractor_name).frontend(self.model.config)
        self.processor = self.frontend.processor(self.checkpoint.or_else(self.model_args.tokenizer_name).tokenizer())
        self.limit(clips)
        take_ids_from(self.processor.tokenizer, self.model)
        self._codes = _settle_languages(self.model, self.frontend.extractor, clips, self.data_args)

    def limit(self, clips: Clips) -> None:
        limit_durations(clips, self.data_args, self.frontend)

    def label(self, clips: Sequence[Utterance]) -> Labels:
        config, codes = self.model.generation_config, [self._codes.get(clip.language) for clip in clips]
        prompts = {code: prompt_for(config, code, None, False)[1:] for code in set(codes)}
        texts = [clip.text or "" for clip in clips]
        if self.data_args.do_lower_case:
            texts = [lower(text, code) for text, code in zip(texts, codes, strict=True)]
        return _encode(self.processor.tokenizer, texts, [prompts[code] for code in codes])

    @staticmethod
    def draft_labels(checkpoint: Checkpoint | None, clips: Sequence[Utterance]) -> Labels:
        assert checkpoint is not None
        texts = [lower(clip.text or "", clip.language) for clip in clips]
        return _encode(checkpoint.tokenizer(), texts, [[0] * 3] * len(clips))  # A language, a task and no timestamps.

    @staticmethod
    def misfits(clips: Sequence[Utterance], labels: Labels, frontend: Frontend) -> Iterator[Finding]:
        for clip, ids in zip(clips, labels, strict=True):
            if len(ids) > (limit := frontend.config.max_target_positions):
                yield Finding(clip, f"with more than Whisper's {limit} tokens", f"It has {len(ids)}.")

    def read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[str]:
        args, features, filler = self.args, batch[self.frontend.input_name], (batch["clips"] == FILLER).tolist()
        limit, beams = args.generation_max_length or self.model.config.max_target_positions, args.generation_num_beams
        config = self.model.generation_config
        usual = prompt_for(config, next(iter(self._codes.values()), None), None, False)
        # A row's labels begin with its prompt.
        starts = batch["labels"][:, : len(usual) - 1].tolist()
        prompts = [usual if min(start, default=-1) < 0 else [usual[0], *start] for start in starts]
        with self.device.generating():
            if args.is_sharded or (beams or 1) > 1:
                options = {"max_length": limit, "num_beams": beams or 1, "synced_gpus": args.is_sharded}
                if takes_a_language(config):
                    names = {token: name for name, token in config.lang_to_id.items()}
                    options["language"] = [names[prompt[1]] for prompt in prompts]
                # One call, or a rank that writes timestamps would decode again alone.
                rows = self.model.generate(
                    features.to(args.device), force_unique_generate_call=True, **options
                ).tolist()
            else:
                _, rows = self.model.greedy(features, prompts, len(usual) + limit, False, filler)
        return [self.processor.tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]

    def score(self, dataset: SpeechDataset, results: list[str]) -> dict[str, float]:
        return score_transcripts(dataset, results, "", self._codes.get(None))


RECIPE = Seq2SeqRecipe


def _encode(tokenizer: Any, texts: Sequence[str], prefixes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Whisper starts its text with a space, unless that would be a token by itself, which decoding suppresses."""
    space = tokenizer.encode(" ", add_special_tokens=False)
    # A text that spells a special token is still text.
    options = {"add_special_tokens": False, "split_special_tokens": any("<|" in text for text in texts)}
    encoded = tokenizer([f" {text}" for text in texts], **options)["input_ids"] if texts else []
    return [
        [*prefix, *ids[ids[:1] == space :], tokenizer.eos_token_id]
        for prefix, ids in zip(prefixes, encoded, strict=True)
    ]


def _load_model(checkpoint: Checkpoint, arguments: ModelArguments) -> Any:
    config = checkpoint.or_else(arguments.config_name).config("seq2seq")
    config.apply_spec_augment = arguments.apply_spec_augment
    model, missing = checkpoint.model("seq2seq", config)
    warn_of_new_weights(missing)
    if arguments.suppress_tokens is not None:
        model.generation_config.suppress_tokens = arguments.suppress_tokens
    encoder = model.model.encoder
    encoder.embed_positions.requires_grad_(False)  # Loading may unfreeze the sinusoids.
    if arguments.freeze_encoder or arguments.freeze_feature_encoder:
        for module in [encoder] if arguments.freeze_encoder else [encoder.conv1, encoder.conv2]:
            module.requires_grad_(False)
    return model


def _settle_languages(model: Any, extractor: Any, clips: Clips, data: DataArguments) -> dict[str | None, str]:
    """The code for each row's language, or for None. The generation config gets the task, and a sole language."""
    config, everything = model.generation_config, clips.train + clips.evaluation
    codes = codes_of_rows((clip.language for clip in everything), config, data.language)
    if not takes_a_language(config):
        if (data.language or "en").lower() not in ("en", "english") or data.task != "transcribe":
            raise UsageError("This checkpoint only transcribes English. Choose a multilingual one.")
        return {}
    config.language, config.task = data.language or getattr(config, "language", None), data.task
    config.forced_decoder_ids = None
    if untold := [clip for clip in clips.train if clip.language not in codes] or [
        clip for clip in clips.evaluation if clip.language not in codes
    ]:
        if len(set(codes.values())) > 1:
            raise UsageError(
                f"The corpus has several languages, but {untold[0].id} and {len(untold) - 1} more clips have none that "
                "Whisper knows. Complete the column, or name one for all with --language."
            )
        config.language = next(iter(codes.values()), config.language)
        if DETECT in prompt_for(config, None, None, False):
            config.language = _detect_language(model, extractor, untold[:: -(-len(untold) // _CLIPS_FOR_DETECTION)])
            logger.warning("No --language was given. The corpus sounds like %r, so that is used.", config.language)
        codes = dict.fromkeys({None, *(clip.language for clip in everything)}, config.language)
    trained = sorted({codes[clip.language] for clip in clips.train or everything})
    config.language = trained[0] if len(trained) == 1 else None
    if len(trained) > 1:
        logger.info("Each clip has its own language (%s), so the model is saved to detect it.", some_of(trained))
    return codes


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
