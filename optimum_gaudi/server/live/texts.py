"""A session's texts: each turn's drafts and then its transcript, one turn after the other."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...data.audio.waveforms import ArrayClip, Waveform
from ...inference.drafts import Drafts
from ...inference.engine.core import Engine
from ...inference.pipelines.base import Recognizer
from ...inference.segmenters.turns import Piece, Turns
from ...inference.transcript import Transcript, join_segments
from ...models.silero import RATE
from ..errors import APIError
from ..metrics import Metrics
from .connection import Connection, new_id

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_MOST_WAITING = 2
_FIRST_DRAFT_SECONDS, _PAUSE_SECONDS = 1.0, 0.25


@dataclass
class Item:
    """A turn."""

    id: str = field(default_factory=lambda: new_id("item"))
    drafts: Drafts | None = None
    """Of its open piece."""
    transcripts: list[Transcript] = field(default_factory=list)
    told: str = ""
    """The end of its deltas."""
    error: APIError | None = None
    is_divided: bool = False
    is_cleared: bool = False

    def as_message(self) -> dict[str, Any]:
        own = {"type": "message", "role": "user", "content": [{"type": "input_audio"}]}
        return {"id": self.id, "object": "realtime.item", "status": "completed"} | own


class Texts:
    def __init__(self, connection: Connection, engine: Engine, metrics: Metrics, delta_seconds: float) -> None:
        self._connection, self._engine, self._metrics, self._delta_seconds = connection, engine, metrics, delta_seconds
        self._waiting, self._running = asyncio.Queue[Any](_MOST_WAITING), set[asyncio.Future[Any]]()
        self._draft: asyncio.Future[None] | None = None
        self._drafted_until, self._unfinished = 0, 0
        self.language: str | None = None
        """Of the latest turn."""

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    async def add(self, item: Item, piece: Piece, pipeline: Recognizer, is_urgent: bool, spoken_at: float) -> None:
        """It waits while too many are under way."""
        self.drop_draft()
        drafts, item.drafts = item.drafts, None
        self._unfinished += 1
        self._running.add(result := asyncio.ensure_future(self._final(piece, pipeline, is_urgent)))
        await self._waiting.put((item, piece, drafts, result, spoken_at))

    async def tell(self) -> None:
        """For ever."""
        while True:
            item, piece, drafts, result, spoken_at = await self._waiting.get()
            try:
                transcript = await result
                start = piece.start / RATE
                self._delta(item, (drafts or Drafts(start, item.told)).rest(transcript, start))
                item.transcripts.append(Transcript(transcript.text, transcript.duration, language=transcript.language))
                self.language = transcript.language if transcript.text else self.language
                self._metrics.audio_seconds.inc(transcript.duration)
            except APIError as error:
                item.error = error
            if piece.ends_the_turn:
                self._complete(item)
                if piece.has_speech:
                    self._metrics.turn_seconds.observe(time.perf_counter() - spoken_at)
            self._running.discard(result)
            self._unfinished -= 1
            self._waiting.task_done()

    async def finish(self) -> None:
        await self._waiting.join()

    def draft_if_due(self, item: Item, turns: Turns, pipeline: Recognizer) -> None:
        """One at a time, and none while a turn waits for its transcript. So under load they thin out."""
        if not (self._delta_seconds and turns.speech and self.is_idle) or (self._draft and not self._draft.done()):
            return
        (first, last), end = turns.speech, turns.end
        if end - first < _FIRST_DRAFT_SECONDS * RATE or end - self._drafted_until < self._delta_seconds * RATE:
            return
        is_pause = end - last >= _PAUSE_SECONDS * RATE
        # The turn may be about to end, and its transcript would wait for the draft.
        if last < self._drafted_until - _PAUSE_SECONDS * RATE or turns.may_end_soon:
            return
        item.drafts = drafts = item.drafts or Drafts(max(turns.start, first - RATE // 2) / RATE, item.told)
        start, stop = (round(each * RATE) for each in drafts.window(end / RATE))
        self._drafted_until, samples = stop, turns.audio(start, stop)
        self._draft = asyncio.ensure_future(
            self._tell_draft(item, drafts, pipeline, samples, start, is_pause and stop == end)
        )

    def drop_draft(self) -> None:
        if self._draft:
            self._draft.cancel()

    async def close(self) -> None:
        tasks = [*self._running, *filter(None, [self._draft])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _tell_draft(
        self, item: Item, drafts: Drafts, pipeline: Recognizer, samples: Waveform, start: int, is_pause: bool
    ) -> None:
        with suppress(APIError):  # The transcript will show whether it matters.
            self._delta(item, drafts.tell(await self._transcribe(samples, pipeline, False), start / RATE, is_pause))
            self._metrics.drafts.inc()

    async def _final(self, piece: Piece, pipeline: Recognizer, is_urgent: bool) -> Transcript:
        if not piece.has_speech:
            return Transcript("", len(piece.samples) / RATE)
        return await self._transcribe(piece.samples, pipeline, is_urgent)

    async def _transcribe(self, samples: Waveform, pipeline: Recognizer, is_urgent: bool) -> Transcript:
        loop, outcomes = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def put(outcome: Any) -> None:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

        request = pipeline.request(ArrayClip("the turn", samples[:, None], RATE))
        request.on_outcome, request.is_urgent = put, is_urgent
        try:
            self._engine.add(request)
            if not isinstance(outcome := await outcomes.get(), Transcript):
                raise APIError.of(outcome)
            return outcome
        finally:
            self._engine.abort(request)

    def _delta(self, item: Item, text: str) -> None:
        if text and not item.is_cleared:
            item.told = text.strip()[-1:]
            self._connection.send(f"{_TRANSCRIPTION}.delta", item_id=item.id, content_index=0, delta=text)

    def _complete(self, item: Item) -> None:
        place, parts = {"item_id": item.id, "content_index": 0}, item.transcripts
        if item.error:
            self._connection.send(f"{_TRANSCRIPTION}.failed", **place, **item.error.body())
            return
        codes = dict.fromkeys(each.language for each in parts if each.language and each.text)
        self._connection.send(
            f"{_TRANSCRIPTION}.completed",
            **place,
            transcript=join_segments(each.text for each in parts if each.text),
            usage={"type": "duration", "seconds": round(sum(each.duration for each in parts), 3)},
            **({"languages": [{"code": code} for code in codes]} if codes else {}),
        )
