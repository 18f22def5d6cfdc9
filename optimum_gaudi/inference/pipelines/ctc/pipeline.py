"""Transcribing with a CTC head."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ....data.audio.waveforms import Clip, Waveform
from ....errors import UsageError, import_extra
from ....execution.runner import Runner
from ....log import logger
from ....models.frontend import Frontend
from ....models.whisper.prompts import code_of_name
from ...engine.request import Chunk
from ...engine.rows import RowBatcher
from ...options import CTC, DecodingOptions
from ...transcript import Transcript
from ..base import Recognizer
from ..encoder import EncoderPipeline, WindowStream
from ..hotwords import usable_hotwords
from .decoding import Emissions, GreedyDecoder, Transcription
from .reading import FrameReader, frames_of
from .search.beam import Beam
from .search.lexicon import Lexicon
from .search.scorer import Scorer
from .stitching import Stitcher


class CTCPipeline(EncoderPipeline[Transcript], Recognizer):
    kind = CTC
    scorer: Scorer | None = None
    instead: Callable[[Any, Emissions], Any] | None = None
    """If it is set, a clip's result is no transcript, but what this makes of the clip and its emissions."""

    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        self.tokenizer, self.language = tokenizer, getattr(tokenizer, "target_lang", None)
        self.decode = GreedyDecoder(tokenizer, frontend.samples_per_frame / frontend.sampling_rate)
        self._lexicon: tuple[Any, Lexicon | None] = None, None
        self._scoring: tuple[Any, ...] = ()
        super().__init__(runner, frontend, RowBatcher(runner, frontend, batch_size, FrameReader()), options)
        if options.lm is None and tokenizer.init_kwargs.get("processor_class") == "Wav2Vec2ProcessorWithLM":
            logger.info("This checkpoint was saved with a language model. Add --lm auto to use it.")
        if (options.beam_size or 1) > 1 and not self.scorer:
            logger.info("--beam_size is for --lm and --hotwords. Without either, decoding is greedy.")

    def configure(self, warnings: list[str] | None) -> None:
        super().configure(warnings)
        options, spelling = self.options, self.decode.spelling
        if options.task == "translate":
            raise UsageError("A CTC model cannot translate. Ask for a transcription, or use Whisper.")
        self._check_languages([options.language] if options.language else options.languages, warnings)
        hotwords = usable_hotwords(options.hotwords, spelling, warnings)
        if options.lm != self._lexicon[0]:
            self._lexicon = options.lm, Lexicon(Path(options.lm), spelling, self.language) if options.lm else None
        if (scoring := (self._lexicon[1], hotwords, options.lm_weight or 0, options.word_bonus or 0)) != self._scoring:
            self._scoring, self.scorer = scoring, Scorer(spelling, *scoring) if options.lm or hotwords else None

    def stream(self, clip: Clip, samples: int) -> WindowStream:
        return (_EmissionStream if self.instead else _TextStream)(clip, samples, self)

    def new_task(self, clip: Clip) -> bool:
        """Whether it needs the logits."""
        return bool(self.scorer or self.instead)

    def transcription(self) -> Transcription:
        return Transcription(self.decode, Beam(self.scorer, self.options.beam_size or 1) if self.scorer else None)

    def transcribe(self, emissions: Emissions) -> Transcript:
        (transcription := self.transcription()).add(0, emissions.frames)
        return replace(transcription.result(emissions.duration), warnings=emissions.warnings)

    def spaced_like(self, reference: str, text: str) -> str:
        return self.decode.spelling.encoder.spaced_like(reference, text)

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        cut = (waveform[: self._unpadded_length(len(waveform), self.sampling_rate // 10)] for _, waveform in excerpts)
        name = self.frontend.input_name
        return [{name: self.frontend.collate([self.frontend.features(each)], len(each))[name]} for each in cut]

    def _check_languages(self, asked: Sequence[str], warnings: list[str] | None) -> None:
        if asked and (own := self.language) and not any(each == own or _is_same(each, own) for each in asked):
            raise UsageError(f"This model has the adapter for {own}. Name that language, or none.")
        if asked and not self.language:
            if warnings is None:
                raise UsageError("This CTC model has no adapters, and writes its own language. Name none.")
            warnings.append("A CTC model takes no language, so it was not used. The text is in the model's own.")


class _TextStream(WindowStream):
    def __init__(self, clip: Clip, samples: int, pipeline: CTCPipeline) -> None:
        super().__init__(clip, samples, pipeline)
        self._transcription = pipeline.transcription()

    def add(self, chunk: Chunk) -> None:
        self._transcription.add(self.first_frame(chunk), frames_of(chunk.output))

    def delta(self) -> str:
        return self._transcription.delta()

    def finish(self, samples: int) -> Transcript:
        return self._transcription.result(samples / self.rate)


class _EmissionStream(WindowStream):
    def __init__(self, clip: Clip, samples: int, pipeline: Any) -> None:
        super().__init__(clip, samples, pipeline)
        self._stitcher, self._instead = Stitcher(pipeline.decode.spelling.blank), pipeline.instead

    def add(self, chunk: Chunk) -> None:
        self._stitcher.add(self.first_frame(chunk), frames_of(chunk.output))

    def finish(self, samples: int) -> Any:
        return self._instead(self.clip, Emissions(self._stitcher.whole(), samples / self.rate))


def _is_same(language: str, adapter: str) -> bool:
    """Clients say "de" or "german", where MMS says "deu"; and "zh" for its "cmn-script_simplified"."""
    langcodes = import_extra("langcodes", "serve", "Comparing languages")
    try:
        tags = (code_of_name(language), adapter.partition("-")[0])
        first, second = (langcodes.standardize_tag(tag, macro=True).partition("-")[0] for tag in tags)
        return langcodes.tag_distance(first, second) <= 1
    except ValueError:
        return False
