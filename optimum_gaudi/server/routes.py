"""OpenAI's and OPEA's routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response, StreamingResponse

from ..data.audio.blocks import DAMAGED, TRUNCATED
from ..data.audio.decoders import AudioError
from ..data.audio.held import HeldAudio
from ..data.utterance import Utterance
from ..inference.options import DecodingOptions
from ..inference.sharing import Line, Ticket
from ..inference.transcript import Transcript
from .errors import Refusal
from .fields import Ask, opea_request
from .gate import Gate
from .metrics import Metrics
from .replies import event, headers_for, reply, warnings_of
from .settings import Settings
from .worker import Event, Order, Worker

_NAME = "the upload"


class Routes:
    worker: Worker
    """Is set once the model is warm."""

    def __init__(self, settings: Settings, defaults: DecodingOptions) -> None:
        self._settings, self._defaults, self.metrics, self._created = settings, defaults, Metrics(), int(time.time())
        self.app = app = FastAPI(openapi_url=None)
        app.add_api_route("/health", self._health, methods=["GET", "HEAD"])
        app.get("/metrics")(self._metrics)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        app.post("/v1/audio/transcriptions")(self._openai)
        app.post("/v1/audio/translations")(self._openai)
        app.post("/v1/asr")(self._opea)
        app.add_exception_handler(HTTPException, lambda _, error: Refusal.of(error).response())
        app.add_middleware(Gate, settings, self.metrics, lambda: self.is_ready)
        if settings.origins:  # Outside the gate: a browser asks first, and without the key.
            anything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
            app.add_middleware(CORSMiddleware, allow_origins=settings.origins, **anything)  # type: ignore[arg-type]

    @property
    def is_ready(self) -> bool:
        return hasattr(self, "worker")

    async def _health(self) -> Response:
        return Response(status_code=200 if self.is_ready else 503)

    async def _metrics(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self._model(self._settings.model_name)]}

    async def _model(self, name: str) -> dict[str, Any]:
        """Every name means the one model."""
        return {"id": name, "object": "model", "created": self._created, "owned_by": "optimum-gaudi"}

    async def _openai(self, request: Request) -> Response:
        async with request.form() as form:
            ask = Ask.of(form.multi_items(), self._defaults, request.scope["path"].endswith("translations"))
            if len(files := form.getlist("file")) != 1 or not isinstance(files[0], UploadFile):
                raise Refusal("Send one audio file as the multipart field 'file', as curl -F file=@a.mp3 does.", "file")
            clip = _clip_of(await files[0].read())
        events = self._events(request, ask, clip)
        first = await anext(events)  # The status waits for it, so that bad audio is a 400 in a stream too.
        if ask.streams:
            stream = _stream(ask, clip, first, events)
            return StreamingResponse(
                stream, 200, {"cache-control": "no-cache", **headers_for(ask, clip)}, "text/event-stream"
            )
        return await asyncio.to_thread(reply, ask, clip, first, self.worker.line)

    async def _opea(self, request: Request) -> Response:
        audio, ask = await asyncio.to_thread(opea_request, await request.body(), self._defaults)
        transcript = await anext(self._events(request, ask, clip := _clip_of(audio)))
        return JSONResponse({"asr_result": transcript.text} | warnings_of(ask, clip), headers=headers_for(ask, clip))

    async def _events(self, request: Request, ask: Ask, clip: Utterance) -> AsyncIterator[Any]:
        """Pieces of text if it streams, and then the transcript."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def tell(event: Event) -> None:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(events.put_nowait, event)

        self.worker.submit(order := Order(partial(self._ticket, ask, clip), tell, ask.streams))
        request.state.at_the_end.callback(self.worker.cancel, order)
        while isinstance(result := await events.get(), str):
            yield result
        if not isinstance(result, Transcript):
            raise Refusal(str(result), "file") if isinstance(result, AudioError) else Refusal.of(result)
        if not result.text and (damage := clip.repairs.get(DAMAGED) or clip.repairs.get(TRUNCATED)):
            raise Refusal(f"No words were heard, and {damage}", "file")
        self.metrics.audio_seconds.inc(result.duration)
        yield result

    def _ticket(self, ask: Ask, clip: Utterance, line: Line) -> Ticket:
        if clip.duration > (limit := self._settings.max_audio_seconds):
            raise AudioError(
                f"The audio is {clip.duration:.1f} s long, and the limit is {limit:g} s. "
                "Send it in parts, or raise --max_audio_seconds."
            )
        ticket = line.ticket(clip, ask.options, ask.languages, ask.format == "verbose_json" and ask.wants_segments)
        ask.warnings.extend(ticket.warnings)
        return ticket


def _clip_of(content: bytes) -> Utterance:
    """It has no path and no name of the client's, so nothing in it can lead to another file."""
    return Utterance(_NAME, HeldAudio(content, _NAME))


async def _stream(ask: Ask, clip: Utterance, item: Any, events: AsyncIterator[Any]) -> AsyncIterator[str]:
    told = 0
    try:
        while isinstance(item, str):
            yield event({"type": "transcript.text.delta", "delta": item})
            told, item = told + len(item), await anext(events)
    except Refusal as refusal:
        yield event(refusal.body())
        return
    if rest := item.text[told:]:
        yield event({"type": "transcript.text.delta", "delta": rest})
    yield event({"type": "transcript.text.done", "text": item.text} | warnings_of(ask, clip))
    yield "data: [DONE]\n\n"
