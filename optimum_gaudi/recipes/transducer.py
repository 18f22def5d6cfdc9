"""Fine-tuning a transducer, with the vocabulary that it has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from torch import Tensor

from ..checkpoints import Checkpoint
from ..data.audio.waveforms import sample_count
from ..data.batching.loading import SpeechDataset
from ..data.corpora.screening import Finding
from ..data.text.casing import is_all_capitals, lower
from ..data.text.vocabulary import LabelEncoder
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..execution.stepping import Counts
from ..execution.transducing import Walk, Walks
from ..log import logger
from ..models.frontend import Frontend
from ..models.transducer.search import TOKEN
from ..training.arguments import GaudiTrainingArguments
from ..training.setup.fields import option, switch
from .arguments import TranscribedCorpusArguments
from .clips import Clips
from .ctc.model import outside_the_vocabulary
from .encoder_arguments import EncoderArguments
from .limits import FULL_BATCH_SECONDS, limit_durations
from .recipe import Labels, Recipe, score_transcripts

# Speech has under one. More means that the text is not this clip's.
_MOST_TOKENS_PER_FRAME = 3


@dataclass
class DataArguments(TranscribedCorpusArguments):
    do_lower_case: bool | None = switch("Train on lower-cased text. Default: only if it is all capitals.")
    chars_to_ignore: list[str] | None = option(None, "Characters to delete from every transcript.")


class TransducerRecipe(Recipe):
    arguments = (EncoderArguments, DataArguments, GaudiTrainingArguments)
    defaults = MappingProxyType({"logging_steps": 25, "metric_for_best_model": "wer"})
    metric_names = ("wer", "cer")
    pipeline = "automatic-speech-recognition"

    def build(self, clips: Clips) -> None:
        if self.args.is_sharded:
            raise UsageError("A transducer cannot be trained with FSDP or DeepSpeed. Use DDP: it fits any card.")
        checkpoint, data = self.checkpoint, self.data_args
        self.frontend = checkpoint.frontend(config := checkpoint.config("transducer"))
        self.limit(clips)
        self._encoder = LabelEncoder(checkpoint.tokenizer(), "".join(data.chars_to_ignore or ()).replace(" ", ""))
        self.processor = self.frontend.processor(self._encoder.tokenizer)
        self._lowers = data.do_lower_case
        if self._lowers is None:
            self._lowers = is_all_capitals(clip.text or "" for clip in clips.train or clips.evaluation)
        logger.info("The labels %s.", "are lower-cased" if self._lowers else "keep their letter case")
        self.leave_out_unspelled(clips)
        checkpoint.port(config).head("transducer").configure(config, self.model_args.config_overrides())
        self.model, missing = checkpoint.model("transducer", config)
        if missing:
            raise UsageError(f"{checkpoint.name} lacks the weights {some_of(missing)}. Choose a whole checkpoint.")
        if self.model_args.freeze_feature_encoder:
            self.model.freeze_feature_encoder()

    @cached_property
    def fixed_flags(self) -> dict[str, Any]:  # type: ignore[override]
        return super().fixed_flags | {"--do_lower_case": self._lowers}

    def limit(self, clips: Clips) -> None:
        limit_durations(clips, self.data_args, self.frontend)

    def leave_out_unspelled(self, clips: Clips) -> None:
        remedy = "A transducer keeps its vocabulary. Spell those out, use --chars_to_ignore, or train a CTC model."
        clips.leave_out_unasked(outside_the_vocabulary(clips.train, self._encoder), remedy)

    def dataset(self, clips: list[Utterance], labels: Labels) -> SpeechDataset:
        seconds = FULL_BATCH_SECONDS if self.data_args.max_duration_in_seconds is None else None
        return replace(super().dataset(clips, labels), seconds_per_row=seconds)

    def label(self, clips: Sequence[Utterance]) -> Labels:
        return _encoded(self._encoder, clips, bool(self._lowers))

    @staticmethod
    def draft_labels(checkpoint: Checkpoint | None, clips: Sequence[Utterance]) -> Labels:
        assert checkpoint is not None
        return _encoded(LabelEncoder(checkpoint.tokenizer()), clips, is_all_capitals(x.text or "" for x in clips))

    @staticmethod
    def misfits(clips: Sequence[Utterance], labels: Labels, frontend: Frontend) -> Iterator[Finding]:
        counts = frontend.count_frames([sample_count(clip, frontend.sampling_rate) - 1 for clip in clips])
        for clip, ids, frames in zip(clips, labels, counts, strict=True):
            if max(len(ids), 1) > _MOST_TOKENS_PER_FRAME * frames:
                yield Finding(clip, "too short for their transcript", f"It has {frames} frames for {len(ids)} tokens.")

    def read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[str]:
        runner = self.device.runner
        assert runner
        encoded, blank = outputs[-1], self.model.config.blank_token_id
        decoder = Walks(runner, runner.model, len(encoded), encoded.shape[1], Counts(), takes_hotwords=False)
        paths = decoder.complete(encoded, list(map(Walk, self.model.frames_in(batch).tolist())))
        rows = ([id for id in path[:, TOKEN].astype(int).tolist() if id != blank] for path in paths)
        return [self._encoder.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in rows]

    def score(self, dataset: SpeechDataset, results: list[str]) -> dict[str, float]:
        return score_transcripts(dataset, results, self._encoder.ignored, None)


RECIPE = TransducerRecipe


def _encoded(encoder: LabelEncoder, clips: Sequence[Utterance], lowers: bool) -> Labels:
    return [encoder.encode(lower(x.text or "", x.language) if lowers else x.text or "", x.language) for x in clips]
