"""Fine-tuning Whisper, with the flags of optimum-habana's example."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from transformers import Seq2SeqTrainer

from ...checkpoints import Checkpoint, check_new_weights
from ...data.audio.decoders import AudioError
from ...data.audio.waveforms import load
from ...data.batching.loading import FILLER, SpeechDataset
from ...data.corpora.screening import Finding
from ...data.utterance import Utterance
from ...errors import UsageError, some_of
from ...log import logger
from ...models.frontend import Frontend
from ...models.whisper.prompts import DETECT, code_of, codes_of_rows, prompt_for, take_ids_from, takes_a_language
from ...training.checkpoints.store import record_to_resume
from ...training.seq2seq import GaudiSeq2SeqTrainingArguments
from ...training.setup.fields import option
from ..arguments import TranscribedCorpusArguments
from ..clips import Clips
from ..limits import CUT_THEM, limit_durations
from ..lora import LoraArguments
from ..recipe import Labels, Recipe, score_transcripts
from .labels import LabelStyle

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
    do_lower_case: bool = option(
        True, "Train on lower-cased text. Default: under finetune, only if it is all capitals."
    )
    language: str | None = option(None, "Of every clip. Default: each row's, else the checkpoint's, else detected.")
    task: str = option(
        "transcribe", "translate, if the text is English and the speech is not.", choices=["transcribe", "translate"]
    )
    label_features_max_length: int | None = option(None, "No effect: labels are padded to --max_graphs lengths.")
    timestamp_share: float = option(0.0, "Of the clips, whose labels have timestamps. Default: under finetune, 0.5.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= (self.timestamp_share or 0) <= 1:
            raise UsageError(f"--timestamp_share is {self.timestamp_share}. Choose a share from 0 to 1.")


class Seq2SeqRecipe(Recipe):
    arguments = (ModelArguments, DataArguments, GaudiSeq2SeqTrainingArguments)
    defaults = MappingProxyType({"logging_steps": 25, "metric_for_best_model": "wer", "learning_rate": 1e-5})
    left_open = LabelStyle._fields
    metric_names = ("wer", "cer")
    pipeline = "automatic-speech-recognition"

    def build(self, clips: Clips) -> None:
        self.model = _load_model(self.checkpoint, self.model_args)
        if self.args.generation_config is not None:
            self.model.generation_config = Seq2SeqTrainer.load_generation_config(self.args.generation_config)
        self.frontend = self.checkpoint.or_else(self.model_args.feature_extractor_name).frontend(self.model.config)
        self.processor = self.frontend.processor(self.checkpoint.or_else(self.model_args.tokenizer_name).tokenizer())
        self.limit(clips)
        take_ids_from(self.processor.tokenizer, self.model)
        self._codes = _settle_languages(self.model, self.frontend.extractor, clips, self.data_args)
        self._style = self._label_style(clips)

    def limit(self, clips: Clips) -> None:
        limit_durations(clips, self.data_args, self.frontend)

    def leave_out_unspelled(self, clips: Clips) -> None:
        """A stream may bring a language that its sample did not have."""
        config, new = self.model.generation_config, {clip.language for clip in clips.train} - self._codes.keys()
        if takes_a_language(config):
            known = {
                each: code for each in new if (code := self.data_args.language or (each and code_of(each, config)))
            }
            self._codes |= known | ({None: config.language} if config.language and None in new else {})
            unknown = (clip for clip in clips.train if clip.language not in self._codes)
            findings = (Finding(clip, "without a language that Whisper knows") for clip in unknown)
            clips.leave_out_unasked(findings, "Complete the column, or name one for all with --language.")

    def most_labels(self) -> float:
        return self.model.config.max_target_positions

    def label(self, clips: Sequence[Utterance]) -> Labels:
        config, codes = self.model.generation_config, [self._codes.get(clip.language) for clip in clips]
        prompts = {code: prompt_for(config, code, None, False)[1:] for code in set(codes)}
        return self._style.encode(
            clips, codes, [prompts[code] for code in codes], self.processor.tokenizer, self.frontend
        )

    @staticmethod
    def draft_labels(checkpoint: Checkpoint | None, clips: Sequence[Utterance]) -> Labels:
        assert checkpoint is not None
        tools = checkpoint.tokenizer(), checkpoint.frontend(checkpoint.config())
        prompts = [[0] * 3] * len(clips)  # A language, a task and no timestamps.
        return LabelStyle.suiting(clips, *tools).encode(clips, [clip.language for clip in clips], prompts, *tools)

    @cached_property
    def fixed_flags(self) -> dict[str, Any]:  # type: ignore[override]
        return super().fixed_flags | self._style.as_flags()

    def _label_style(self, clips: Clips) -> LabelStyle:
        """As the flags say, else as the resumed run had it, else as suits the corpus."""
        given = {name: value for name in LabelStyle._fields if (value := getattr(self.data_args, name)) is not None}
        if (record := record_to_resume(self.output, self.args.resume_from_checkpoint)) is None:
            usual = LabelStyle.suiting(clips.train or clips.evaluation, self.processor.tokenizer, self.frontend)
        else:
            usual = LabelStyle.recorded_in(record.get("flags", {}))
            if given.get("timestamp_share", usual.timestamp_share) != usual.timestamp_share:
                raise UsageError(
                    f"Cannot resume: --timestamp_share was {usual.timestamp_share}, not {given['timestamp_share']}. "
                    "Restore it, or start a new run elsewhere."
                )
        style = usual._replace(**given)
        case = "are lower-cased" if style.do_lower_case else "keep their letter case"
        logger.info("The labels %s, and %.0f%% of them have timestamps.", case, 100 * style.timestamp_share)
        return style

    @staticmethod
    def misfits(clips: Sequence[Utterance], labels: Labels, frontend: Frontend) -> Iterator[Finding]:
        for clip, ids in zip(clips, labels, strict=True):
            if len(ids) > (limit := frontend.config.max_target_positions):
                yield Finding(clip, f"with more than Whisper's {limit} tokens", f"It has {len(ids)}.")

    def leave_out_misfits(self, clips: Clips, labels: Mapping[int, Sequence[int]]) -> None:
        """They cannot be evaluated either."""
        misfits = self.misfits(everything := clips.everything, [labels[id(clip)] for clip in everything], self.frontend)
        if self.data_args.max_duration_in_seconds is None:
            remedy = f"{CUT_THEM}, or leave them out with --max_duration_in_seconds 30."
            clips.leave_out_unasked(misfits, remedy, of_evaluation_too=True)
        else:
            clips.leave_out(misfits, of_evaluation_too=True)

    def suits(self, dataset: SpeechDataset, speed: float) -> Sequence[bool]:
        """A label with timestamps fits only its own speed."""
        pairs: Any = zip(dataset.clips, dataset.lengths, strict=True)
        window, is_timed = self.frontend.window, self._style.is_timed
        return [speed == 1 or (length / speed <= window and not is_timed(clip)) for clip, length in pairs]

    def read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[str]:
        args, features, filler = self.args, batch[self.frontend.input_name], (batch["clips"] == FILLER).tolist()
        limit, beams = args.generation_max_length or self.model.config.max_target_positions, args.generation_num_beams
        config = self.model.generation_config
        usual = prompt_for(config, next(iter(self._codes.values()), None), None, False)
        # A row's labels begin with its prompt, whose last token may be a timestamp.
        starts = batch["labels"][:, : len(usual) - 1].tolist()
        prompts = [usual if min(start, default=-1) < 0 else [usual[0], *start[:-1], usual[-1]] for start in starts]
        with self.device.generating():
            if args.is_sharded:
                options = {"max_length": limit, "num_beams": beams or 1, "synced_gpus": args.is_sharded}
                if takes_a_language(config):
                    names = {token: name for name, token in config.lang_to_id.items()}
                    options["language"] = [names[prompt[1]] for prompt in prompts]
                # One call, or a rank that writes timestamps would decode again alone.
                rows = self.model.generate(
                    features.to(args.device), force_unique_generate_call=True, **options
                ).tolist()
            else:
                wanted = [None if is_filler else prompt for prompt, is_filler in zip(prompts, filler, strict=True)]
                rows = self.model.static_decoder(features, wanted, len(usual) + limit, beams or 1)
        return [self.processor.tokenizer.decode(row, skip_special_tokens=True).strip() for row in rows]

    def score(self, dataset: SpeechDataset, results: list[str]) -> dict[str, float]:
        return score_transcripts(dataset, results, "", self._codes.get(None))


RECIPE = Seq2SeqRecipe


def _load_model(checkpoint: Checkpoint, arguments: ModelArguments) -> Any:
    config = checkpoint.or_else(arguments.config_name).config("seq2seq")
    config.apply_spec_augment = arguments.apply_spec_augment
    model, missing = checkpoint.model("seq2seq", config)
    check_new_weights(checkpoint, model, missing)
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
    config, everything = model.generation_config, clips.everything
    codes = codes_of_rows((clip.language for clip in everything), config, data.language)
    if not takes_a_language(config):
        if (data.language or "en").lower() not in ("en", "english") or data.task != "transcribe":
            raise UsageError("This checkpoint only transcribes English. Choose a multilingual one.")
        return {}
    config.language, config.task = data.language or getattr(config, "language", None), data.task
    config.forced_decoder_ids = None
    if untold := [clip for clip in clips.train if clip.language not in codes] or [
        clip for clip in everything if clip.language not in codes
    ]:
        is_foreign = clips.rules > 1 and any(clip.language for clip in untold)
        if len(set(codes.values())) + is_foreign > 1:
            raise UsageError(
                f"The corpus has several languages, but {untold[0].id} and {len(untold) - 1} more clips have none that "
                "Whisper knows. Complete the column, or name one for all with --language."
            )
        config.language = next(iter(codes.values()), config.language)
        if DETECT in prompt_for(config, None, None, False):
            sample = untold[:: -(-len(untold) // _CLIPS_FOR_DETECTION)]
            config.language = _detect_language(model, extractor, sample, 0.75 if clips.rules > 1 else 0.5)
            logger.info("No --language was given. The corpus sounds like %r, so that is used.", config.language)
        codes = dict.fromkeys({None, *(clip.language for clip in everything)}, config.language)
    trained = sorted({codes[clip.language] for clip in clips.train or everything})
    config.language = trained[0] if len(trained) == 1 else None
    if len(trained) > 1:
        logger.info("Each clip has its own language (%s), so the model is saved to detect it.", some_of(trained))
    return codes


@torch.no_grad()
def _detect_language(model: Any, extractor: Any, clips: Sequence[Utterance], majority: float) -> str:
    """The one that more than this share of the clips sound like."""
    names, votes = {token: name for name, token in model.generation_config.lang_to_id.items()}, Counter[str]()
    for clip in clips:
        with suppress(AudioError):  # Training reports it.
            audio = load(clip, extractor.sampling_rate)
            features = extractor(audio, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
            votes[names[int(model.detect_language(features))].strip("<|>")] += 1
    if max(votes.values(), default=0) <= majority * votes.total():
        raise UsageError(f"The corpus's language is unclear ({some_of(votes)}). Name it with --language.")
    return votes.most_common(1)[0][0]
