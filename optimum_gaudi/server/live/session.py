"""One live session, from its first event to its last."""

import asyncio
import time
from typing import Any

from ...data.audio.waveforms import Waveform
from ...inference.engine.core import Engine
from ...inference.pipelines.base import Recognizer
from ...inference.segmenters.turns import Began, Piece, Turns
from ...inference.segmenters.vad import LiveMeter
from ...models.silero import RATE, STEP
from ...workers.pool import WorkerError
from ..errors import APIError
from ..metrics import Metrics
from ..settings import Settings
from .config import Config
from .connection import APPEND, FAILED, POLICY, RESTART, ClosedError, Connection, Event, new_id
from .formats import FrameDecoder
from .texts import Item, Texts

_BUFFER = "input_audio_buffer"
_SECONDS_AT_A_TIME, _FEWEST_STEPS = 10, 2
# A client that is so far ahead of a speaker sends a recording. Its turns wait like uploads, and get no drafts.
_HURRIED_SECONDS, _MOST_LEAD_SECONDS, _FASTEST_SPEAKER = 20, 40, 1.5


class Session:
    def __init__(
        self, connection: Connection, pipeline: Recognizer, engine: Engine, metrics: Metrics, settings: Settings
    ) -> None:
        self._connection, self._engine, self._settings, self._id = connection, engine, settings, new_id("sess")
        self._servers = self._pipeline = pipeline
        self._for_drafts: tuple[Any, Recognizer] | None = None
        self._texts = Texts(connection, engine, metrics, settings.delta_seconds)
        self._turns = Turns(pipeline.longest_chunk * RATE // pipeline.sampling_rate, pipeline.options.vad)
        self._config, self._meter = Config(), LiveMeter()
        self._decoder, self._undecoded = FrameDecoder(self._config.format), b""
        self._item, self._has_begun = Item(), False
        self._previous: str | None = None
        self._lead, self._arrived = 0.0, time.perf_counter()

    async def run(self, model: str | None) -> None:
        """Until the client leaves, or is sent away."""
        connection, ending = self._connection, None
        parts = self._listen(model), self._texts.tell(), self._watch(), connection.receive(), connection.transmit()
        tasks = list(map(asyncio.ensure_future, parts))
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        except ClosedError as closed:
            ending = closed.code, closed.error
        except Exception as error:
            ending = FAILED, APIError.of(error)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, self._texts.close(), return_exceptions=True)
        if ending:
            await connection.close(*ending)

    async def _listen(self, model: str | None) -> None:
        await self._configure(Config.first(model and model[:500]), "session.created", [])
        while event := await self._connection.next():
            try:
                await self._handle(event)
            except APIError as error:
                self._connection.send_error(error, event.id)
        await self._flush()
        if self._turns.speech or self._item.is_divided:
            await self._end(self._turns.commit())
        await self._texts.finish()
        raise ClosedError(RESTART)

    async def _watch(self) -> None:
        limit, busy_at = self._settings.max_idle_seconds, 0.0
        while (left := max(self._connection.heard_at, busy_at) + limit - time.perf_counter()) > 0:
            await asyncio.sleep(min(left, 1))
            busy_at = busy_at if self._texts.is_idle else time.perf_counter()
        message = f"Nothing was sent for {limit:g} s. Connect again, or raise --max_idle_seconds."
        raise ClosedError(POLICY, APIError(message, code="session_expired"))

    async def _handle(self, event: Event) -> None:
        if isinstance(event.body, APIError):
            raise event.body
        if event.type == APPEND:
            await self._append(event.body, event.arrived)
        elif event.type == f"{_BUFFER}.commit":
            await self._flush()
            self._arrived = event.arrived
            await self._end(self._turns.commit()._replace(silence=0))
        elif event.type == f"{_BUFFER}.clear":
            await self._flush()
            self._turns.commit()
            self._texts.drop_draft()
            self._item.is_cleared = True
            self._item, self._has_begun = Item(), False
            self._connection.send(f"{_BUFFER}.cleared")
        elif event.type == "session.update":
            warnings: list[str] = []
            await self._configure(
                self._config.updated(event.body.get("session"), warnings), "session.updated", warnings
            )
        else:
            known = f"session.update, or {_BUFFER}.append, .commit or .clear"
            raise APIError(
                f"{event.type[:60]!a} is no event of a transcription. Send {known}.", "type", code="invalid_value"
            )

    async def _configure(self, config: Config, reply: str, warnings: list[str]) -> None:
        """The options hold for every turn that has yet to end."""
        pipeline = self._servers
        if options := config.options:
            try:
                pipeline = await asyncio.to_thread(
                    lambda: pipeline.with_options(pipeline.given.updated(options), warnings)
                )
            except ValueError as error:
                raise APIError(str(error), "session.audio.input.transcription", code="invalid_value") from None
        if config.format != self._decoder.format:
            await self._flush()
            self._decoder = FrameDecoder(config.format)
        elif self._undecoded:
            await self._append(b"", self._arrived, 0)
        self._config, self._pipeline, self._for_drafts, self._turns.detection = config, pipeline, None, config.detection
        own = {"id": self._id, "object": "realtime.transcription_session"} | (
            {"warnings": warnings} if warnings else {}
        )
        self._connection.send(reply, session=own | config.as_shown())

    async def _append(self, content: bytes, arrived: float, fewest_steps: int = _FEWEST_STEPS) -> None:
        pace, content, self._undecoded = self._decoder.bytes_per_second, self._undecoded + content, b""
        # Each call to a worker costs more than a step does.
        if len(content) < fewest_steps * STEP * pace // RATE and not self._turns.may_end_soon:
            self._undecoded = content
            return
        caught_up, self._arrived = _FASTEST_SPEAKER * (arrived - self._arrived), arrived
        self._lead = min(max(self._lead - caught_up, 0) + len(content) / pace, _MOST_LEAD_SECONDS)
        for first in range(0, len(content), size := _SECONDS_AT_A_TIME * pace):
            await self._hear(self._decoder(content[first : first + size]))
        if self._lead < _HURRIED_SECONDS and self._settings.delta_seconds and self._turns.speech:
            self._texts.draft_if_due(self._item, self._turns, await self._pipeline_for_drafts())

    async def _flush(self) -> None:
        await self._hear(self._decoder(self._undecoded))
        self._undecoded = b""
        await self._hear(self._decoder.flush())

    async def _hear(self, samples: Waveform) -> None:
        if len(block := self._turns.add(samples)):
            for found in self._turns.judge(await self._probabilities(block)):
                if isinstance(found, Piece):
                    await self._end(found)
                else:
                    self._begin(found)

    async def _probabilities(self, block: Waveform) -> list[float]:
        """Its state goes to the worker and back, so a session outlives any worker."""
        for is_last in (False, False, True):
            try:
                work = self._engine.hosts.submit(_measured, self._meter, block)
                probabilities, self._meter = await asyncio.shield(asyncio.wrap_future(work))
                break
            except WorkerError:
                if is_last:
                    raise
        return probabilities

    def _begin(self, began: Began) -> None:
        if self._turns.detection and not self._has_begun:
            self._has_begun, start = True, began.start * 1000 // RATE
            self._connection.send(f"{_BUFFER}.speech_started", item_id=self._item.id, audio_start_ms=start)

    async def _end(self, piece: Piece) -> None:
        """An empty commit gives an empty transcript: the frameworks take any error for the end of the call."""
        item, send = self._item, self._connection.send
        if piece.ends_the_turn:
            if self._has_begun:
                end = (piece.start + len(piece.samples)) * 1000 // RATE
                send(f"{_BUFFER}.speech_stopped", item_id=item.id, audio_end_ms=end)
            send(f"{_BUFFER}.committed", item_id=item.id, previous_item_id=self._previous)
            for stage in ("added", "done"):
                send(f"conversation.item.{stage}", item=item.as_message(), previous_item_id=self._previous)
            self._item, self._previous, self._has_begun = Item(), item.id, False
        item.is_divided |= not piece.ends_the_turn
        spoken_at = self._arrived - piece.silence / RATE
        await self._texts.add(item, piece, self._pipeline, self._lead < _HURRIED_SECONDS, spoken_at)

    async def _pipeline_for_drafts(self) -> Recognizer:
        if self._for_drafts is None or self._for_drafts[0] != self._texts.language:
            language, own = self._texts.language, self._pipeline
            if (options := own.options_for_drafts(language)) != own.given:
                own = await asyncio.to_thread(self._servers.with_options, options, [])
            self._for_drafts = language, own
        return self._for_drafts[1]


def _measured(meter: LiveMeter, block: Waveform) -> tuple[list[float], LiveMeter]:
    return meter.probabilities(block), meter
