"""Transcribing with a CTC head."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ...data.audio.waveforms import Clip, Waveform
from ...data.batching.buckets import Shape
from ...errors import UsageError
from ...execution.runner import Runner
from ...log import logger
from ...models.frontend import Frontend
from ..batches import BatchedEngine
from ..options import DecodingOptions
from ..transcript import Transcript
from .decoding import GreedyDecoder, Hearing, Transcription, Undecoded
from .search.beam import BEAM_SIZE, Beam
from .search.lexicon import Lexicon
from .search.scorer import Scorer
from .stitching import Frames

_CHOICES = 16


class CTCEngine(BatchedEngine[Transcript]):
    default_window_seconds = 8.0

    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        self.language = getattr(tokenizer, "target_lang", None)
        if options.task is not None or options.language not in (None, self.language):
            raise UsageError("A CTC model takes no task, and its language is that of its adapter. Name neither.")
        options.refuse("a CTC model", "vad", "temperature", "prompt")
        super().__init__(runner, frontend, batch_size, options.window_seconds)
        self._decode = GreedyDecoder(tokenizer, self.stride / self.sampling_rate)
        self.spelling, self.options = self._decode.spelling, options
        self._lexicon = None if options.lm is None else Lexicon(Path(options.lm), self.spelling, self.language)
        self.scorer = self.scorer_for(options)
        self.wants_choices = self.scorer is not None
        self._instead: Callable[[Any, Hearing], Any] | None = None
        if options.lm is None and tokenizer.init_kwargs.get("processor_class") == "Wav2Vec2ProcessorWithLM":
            logger.info("This checkpoint was saved with a language model. Add --lm auto to use it.")
        if options.beam_size and not self.scorer:
            logger.info("--beam_size is for --lm and --hotwords. Without either, decoding is greedy.")

    def scorer_for(self, options: DecodingOptions) -> Scorer | None:
        if not (self._lexicon or options.phrases):
            return None
        return Scorer(self.spelling, self._lexicon, options.phrases, **options.weights)

    def transcription(self, scorer: Scorer | None) -> Transcription:
        return Transcription(self._decode, Beam(scorer, self.options.beam_size or BEAM_SIZE) if scorer else None)

    def hand_over(self, instead: Callable[[Any, Hearing], Any]) -> None:
        """From now on a clip's result is what `instead` makes of the clip and its frames."""
        self._instead, self.wants_choices = instead, True

    def collector(self) -> Any:
        return Undecoded(self.spelling.blank) if self._instead else self.transcription(self.scorer)

    def spaced_like(self, reference: str, text: str) -> str:
        return self.spelling.encoder.spaced_like(reference, text)

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        cut = (waveform[: self._unpadded_length(len(waveform), self.sampling_rate // 10)] for _, waveform in excerpts)
        name = self.frontend.input_name
        return [{name: self._filler_batch(Shape(1, len(waveform)), [waveform])[name]} for waveform in cut]

    def _result(self, clip: Clip, collector: Any, samples: int) -> Any:
        result: Any = super()._result(clip, collector, samples)
        return self._instead(clip, result) if self._instead else result

    def _read(self, outputs: Any, frames: list[int]) -> list[Frames]:
        ids, probabilities = outputs.logits.argmax(-1).cpu(), outputs.logits.float().softmax(-1).amax(-1).cpu()
        columns = [ids.int(), probabilities]
        if self.wants_choices:  # On the host, where no shape of it is compiled.
            scores, choices = (
                (logits := outputs.logits.cpu()).float().log_softmax(-1).topk(min(_CHOICES, logits.shape[-1]))
            )
            columns += choices.int(), scores
        # Copies: a small tensor that is kept would pin the allocator's large blocks around it.
        return [Frames(*(each[row, :count].numpy().copy() for each in columns)) for row, count in enumerate(frames)]
