"""Passages of many callers in the slots of Whisper's decoder."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ...backends.memory import explained_if_out_of_memory
from ...data.audio.waveforms import Clip, sample_count
from ...errors import some_of
from ...execution.decoding import Counts
from ...models.whisper.prompts import code_of, prompt_for, takes_a_language
from ..options import DecodingOptions
from ..sharing import Line, Ticket
from ..transcript import Transcript, join_segments
from .engine import OUT_OF_MEMORY, WhisperEngine
from .listener import Listener, Recording
from .passages import Passage


class _Ticket(Ticket):
    def __init__(self, engine: WhisperEngine, listener: Listener, recording: Recording, keeps_its_slot: bool) -> None:
        super().__init__()
        self._engine, self.listener, self.recording = engine, listener, recording
        self.keeps_its_slot = keeps_its_slot
        """Without voice detection a long clip is one passage."""
        self._part, self._segment, self._last_text = 0, 0, ""

    def pieces(self) -> Iterator[tuple[Passage, Tensor]]:
        return self._engine.passages(self.recording, self.listener)

    @property
    def is_on_device(self) -> bool:
        return self.recording.pending > 1

    def news(self) -> str:
        texts = []
        for part in self.recording.parts[self._part :]:
            texts += [segment.text for segment in part.segments[self._segment :]]
            self._segment = len(part.segments)
            if not part.is_finished:
                break
            self._part, self._segment = self._part + 1, 0
        before, self._last_text = self._last_text, texts[-1] if texts else self._last_text
        return join_segments([before, *texts])[len(before.strip()) :]

    def result(self) -> Transcript:
        if self.recording.error:
            raise self.recording.error
        return self._engine.transcript(self.recording, self.listener)


class WhisperLine(Line):
    def __init__(self, engine: WhisperEngine) -> None:
        super().__init__()
        self._engine, self.rows = engine, engine.slots
        self._encoding = threading.Lock()  # A tokenizer changes its own settings to encode.

    def warm_up(self) -> None:
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            self._batch = self._engine.batch(Counts())
            self._batch.complete([partial(self._engine.rehearse, for_any_options=True)] * 2)
        self._batch.counts = self.counts

    def ticket(self, clip: Clip, options: DecodingOptions, languages: Sequence[str], divided: bool) -> Ticket:
        engine, model = self._engine, self._engine.runner.model
        config, is_short = model.generation_config, sample_count(clip, engine.sampling_rate) <= engine.longest_row
        if divided and is_short and engine.listener.can_align and not options.timestamps:
            options = replace(options, word_timestamps=True)
        warnings: list[str] = []
        with self._encoding:
            listener = Listener(model, engine.frontend, engine.tokenizer, options, warnings)
        if len(known := [each for each in languages if code_of(each, config)]) not in (0, len(languages)):
            unknown = [ascii(each[:50]) for each in languages if each not in known]
            warnings.append(f"This model does not know {some_of(unknown)}, so it chose among the other languages.")
            languages = known
        if not takes_a_language(config) and any(code_of(each, config) for each in languages):
            languages = ()  # English is all that it knows.
        named: Sequence[str | None] = languages
        prompts = [prompt_for(config, each, options.task, True) for each in named or [options.language]]
        recording = Recording(clip, prompts[0])
        if len(prompts) > 1:
            recording.detect_among([prompt[1] for prompt in prompts])
        ticket = _Ticket(engine, listener, recording, not (is_short or options.vad))
        ticket.warnings = warnings
        return ticket

    def tokens_of(self, text: str) -> list[int]:
        with self._encoding:
            return self._engine.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def turn(self, tickets: Sequence[Any]) -> Sequence[Ticket]:
        """Starts one passage, or else takes steps. One slot stays free of those that would keep it."""
        may_keep = sum(each.keeps_its_slot and each.is_on_device for each in tickets) < max(self.rows - 1, 1)
        ticket = next((each for each in tickets if each.ready and (may_keep or not each.keeps_its_slot)), None)
        with explained_if_out_of_memory(OUT_OF_MEMORY):
            if ticket is None or not self._batch.has_room:
                self._batch.advance()
                return []
            ticket.recording.pending += 1
            self._batch.start(partial(ticket.listener, ticket.recording, *ticket.ready.popleft()), owner=ticket)
        return [ticket]

    def drop(self, ticket: Ticket) -> None:
        self._batch.drop(ticket)
