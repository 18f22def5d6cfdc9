"""OpenAI's and OPEA's routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

from fastapi import FastAPI, Request, WebSocket
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response, StreamingResponse

from ..data.audio.blocks import DAMAGED, TRUNCATED
from ..data.audio.decoders import AudioError
from ..data.audio.in_memory import InMemoryAudio
from ..data.audio.tails import FileContent
from ..data.audio.waveforms import Clip
from ..data.hosts import killed_its_worker
from ..data.utterance import Learned, Utterance
from ..inference.engine.core import Engine
from ..inference.options import CHANNELS
from ..inference.pipelines.base import Recognizer
from ..inference.speakers import channels_of, merged
from ..inference.transcript import Transcript
from ..jobs.formats import SUBTITLES
from ..workers.pool import WorkerError
from .admission import AdmissionMiddleware
from .errors import APIError
from .fields import Fields, opea_request
from .live.sessions import Sessions
from .metrics import Metrics
from .page import page
from .replies import diarized, event, headers_for, reply, warnings_of
from .settings import Settings

_NAME = "the upload"
_MOST_FILES, _BYTES_IN_MEMORY = 8, 1 << 20


class Routes:
    """An upload waits in a temporary file, unless it is small."""

    pipeline: Recognizer
    engine: Engine
    """Both are set once the model is warm."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.metrics, self._created = settings, Metrics(), int(time.time())
        self._parsing, self.sessions = asyncio.Lock(), Sessions(settings, self.metrics)
        self.app = app = FastAPI(openapi_url=None)
        app.add_api_route("/health", self._health, methods=["GET", "HEAD"])
        app.get("/metrics")(self._metrics)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._model)
        app.post("/v1/audio/transcriptions")(self._openai)
        app.post("/v1/audio/translations")(self._openai)
        app.post("/v1/asr")(self._opea)
        app.add_api_websocket_route("/v1/realtime", self._realtime)
        app.add_api_route("/", page, methods=["GET", "HEAD"])
        app.add_exception_handler(HTTPException, lambda _, error: APIError.of(error).response())
        app.add_middleware(AdmissionMiddleware, settings, self.metrics, lambda: self.is_ready)
        if settings.origins:  # Outside the gate: a browser asks first, and without the key.
            anything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
            app.add_middleware(CORSMiddleware, allow_origins=settings.origins, **anything)  # type: ignore[arg-type]

    @property
    def is_ready(self) -> bool:
        return hasattr(self, "engine")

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
        form = await request.state.at_the_end.enter_async_context(request.form(max_files=_MOST_FILES))
        fields = Fields.of(form.multi_items(), self.pipeline.given, request.scope["path"].endswith("translations"))
        if len(files := form.getlist("file")) != 1 or not isinstance(files[0], UploadFile):
            raise APIError("Send one audio file as the multipart field 'file', as curl -F file=@a.mp3 does.", "file")
        clip, pipeline = await asyncio.to_thread(self._prepare, fields, files[0].file)
        events = self._events(request, clip, pipeline, fields.streams)
        first = await anext(events)  # The status waits for it, so that bad audio is a 400 in a stream too.
        if fields.streams:
            headers = {"cache-control": "no-cache", **headers_for([*clip.repairs.values(), *pipeline.warnings])}
            return StreamingResponse(
                _stream(first, events, fields.format == "diarized_json"), 200, headers, "text/event-stream"
            )
        return await asyncio.to_thread(reply, fields, clip, first, pipeline, self._settings.cues)

    async def _realtime(self, socket: WebSocket) -> None:
        await self.sessions.serve(socket, self.pipeline, self.engine)

    async def _opea(self, request: Request) -> Response:
        file = request.state.at_the_end.enter_context(SpooledTemporaryFile(_BYTES_IN_MEMORY))  # noqa: SIM115
        async for piece in request.stream():
            file.write(piece)
        async with self._parsing:  # JSON is parsed in memory, so one body at a time.
            fields = await asyncio.to_thread(opea_request, file, self.pipeline.given)
        transcript = await anext(self._events(request, *await asyncio.to_thread(self._prepare, fields, file), False))
        body = {"asr_result": transcript.text} | warnings_of(transcript)
        return JSONResponse(body, headers=headers_for(transcript.warnings))

    def _prepare(self, fields: Fields, file: Any) -> tuple[Utterance, Recognizer]:
        """The clip has no path and no name of the client's, so nothing in it can lead to another file."""
        clip, options = Utterance(_NAME, InMemoryAudio(FileContent(file), _NAME)), dict(fields.options)
        self._read_header(clip)
        if clip.duration > (limit := self._settings.max_audio_seconds):
            raise AudioError(
                f"The audio is {clip.duration:.1f} s long, and the limit is {limit:g} s. "
                "Send it in parts, or raise --max_audio_seconds."
            )
        if fields.format == "verbose_json" and fields.wants_segments and self.pipeline.has_word_times_for(clip):
            options["word_timestamps"] = True
        given = replace(self.pipeline.given.updated(options), subtitles=fields.format in SUBTITLES)
        return clip, self.pipeline.with_options(given, fields.warnings)

    def _read_header(self, clip: Utterance) -> None:
        """On a worker: an upload that crashes a decoder must not take the server with it."""
        for is_last in (False, True):  # One death may be the system's doing.
            try:
                clip.learned = self.engine.hosts.submit(_header_of, clip).result()
                return
            except WorkerError as error:
                if is_last:
                    raise killed_its_worker(_NAME, error) from None

    async def _events(self, http: Request, clip: Utterance, pipeline: Recognizer, streams: bool) -> AsyncIterator[Any]:
        """Deltas if it `streams`, and then the transcript."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def put(item: Any) -> None:
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(events.put_nowait, item)

        by_channel = pipeline.options.speakers == CHANNELS
        requests = list(map(pipeline.request, await asyncio.to_thread(_channels, clip) if by_channel else [clip]))
        for request in requests:
            request.on_outcome, request.on_delta = put, put if streams and not by_channel else None
            http.state.at_the_end.callback(self.engine.abort, request)
            self.engine.add(request)
        for _ in requests:
            while isinstance(result := await events.get(), str):
                yield result
            if not isinstance(result, Transcript):
                raise APIError.of(result)
        if by_channel:
            result = await asyncio.to_thread(merged, clip, [request.outcome for request in requests])
        if not result.text and (damage := clip.repairs.get(DAMAGED) or clip.repairs.get(TRUNCATED)):
            raise APIError(f"No words were found, and {damage}", "file")
        self.metrics.note(requests[0], result)
        yield result


def _header_of(clip: Utterance) -> Learned:
    clip.duration  # noqa: B018
    return clip.learned


def _channels(clip: Utterance) -> list[Clip]:
    """Each header is read here, and not in the event loop."""
    return [channel for channel in channels_of(clip) if channel.duration is not None]


async def _stream(item: Any, events: AsyncIterator[Any], is_diarized: bool) -> AsyncIterator[str]:
    sent = 0
    try:
        while isinstance(item, str):
            yield event({"type": "transcript.text.delta", "delta": item})
            sent, item = sent + len(item), await anext(events)
    except APIError as error:
        yield event(error.body())
        return
    for segment in diarized(item) if is_diarized else ():
        yield event(segment)
    if not is_diarized and (rest := item.text[sent:]):
        yield event({"type": "transcript.text.delta", "delta": rest})
    yield event({"type": "transcript.text.done", "text": item.text} | warnings_of(item))
    yield "data: [DONE]\n\n"
