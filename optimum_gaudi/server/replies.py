"""A transcript in OpenAI's formats."""

import json
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import regex
from starlette.responses import JSONResponse, Response

from ..data.text.spelling import join_words
from ..data.utterance import Utterance
from ..inference.options import WHISPER, CueOptions
from ..inference.pipelines.base import Recognizer
from ..inference.transcript import Segment, Transcript, as_written, ends_a_sentence
from ..jobs.cues import cues
from ..jobs.formats import render
from ..models.whisper.prompts import name_of_code
from .fields import Fields

_OUTER_MARKS = regex.compile(r"^[\p{P}--[%#&@'\-]]+|[\p{P}--[%#&@']]+$", regex.V1)
_NEUTRAL = {"temperature": 0.0, "avg_logprob": 0.0, "compression_ratio": 1.0, "no_speech_prob": 0.0}


def reply(
    fields: Fields, clip: Utterance, transcript: Transcript, pipeline: Recognizer, limits: CueOptions
) -> Response:
    if fields.format in ("text", "srt", "vtt"):
        text = render("txt" if fields.format == "text" else fields.format, clip, None, transcript, limits)
        return Response(
            text,
            headers=headers_for(transcript.warnings),
            media_type="text/vtt" if fields.format == "vtt" else "text/plain",
        )
    body: dict[str, Any] = {"text": transcript.text}
    if fields.format == "verbose_json":
        body |= _verbose(fields, transcript, pipeline)
    elif fields.format == "diarized_json":
        body |= {"task": "transcribe", "duration": transcript.duration, "segments": diarized(transcript)}
    elif transcript.language and not fields.is_translation:
        codes = dict.fromkeys([transcript.language, *(segment.language for segment in transcript.segments or ())])
        body["languages"] = [{"code": code} for code in codes]
    if not fields.is_translation:
        body["usage"] = {"type": "duration", "seconds": math.ceil(transcript.duration)}
    return JSONResponse(body | warnings_of(transcript), headers=headers_for(transcript.warnings))


def diarized(transcript: Transcript) -> list[dict[str, Any]]:
    return [
        {"type": "transcript.text.segment", "id": f"seg_{number}", "text": each.text, "speaker": each.speaker}
        | {"start": round(each.start, 3), "end": round(each.end, 3)}
        for number, each in enumerate(transcript.segments or ())
    ]


def warnings_of(transcript: Transcript) -> dict[str, Sequence[str]]:
    return {"warnings": transcript.warnings} if transcript.warnings else {}


def headers_for(warnings: Sequence[str]) -> dict[str, str]:
    return {"x-audio-warnings": json.dumps(warnings)} if warnings else {}


def event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _verbose(fields: Fields, transcript: Transcript, pipeline: Recognizer) -> dict[str, Any]:
    is_english = pipeline.options.task == "translate" or (pipeline.kind == WHISPER and not transcript.language)
    language = "en" if is_english else transcript.language or pipeline.language or "unknown"
    body: dict[str, Any] = {
        "task": pipeline.options.task or "transcribe",
        "language": name_of_code(language),
        "duration": transcript.duration,
        "skipped": transcript.skipped,
    }
    if fields.wants_segments:
        body["segments"] = [
            {"id": number, "seek": 0, "start": round(segment.start, 3), "end": round(segment.end, 3)}
            | {
                "text": f" {segment.text}",
                "tokens": pipeline.tokens_of(f" {segment.text}"),
                **_NEUTRAL,
                **vars(segment),
            }
            for number, segment in enumerate(_segments(transcript))
        ]
    if fields.wants_words:
        body["words"] = [
            {"word": _OUTER_MARKS.sub("", word) or word, "start": round(start, 3), "end": round(end, 3)}
            | {"confidence": round(confidence, 3)}
            for word, start, end, confidence in transcript.words
        ]
    return body


def _segments(transcript: Transcript) -> Sequence[Segment]:
    """Whisper gives a short clip one segment. Its words' times divide it into sentences."""
    if transcript.segments is None:
        return [Segment(join_words(cue.lines), cue.start, cue.end) for cue in cues(transcript)]
    if len(transcript.segments) != 1 or not transcript.words:
        return transcript.segments
    words, figures = as_written(transcript), vars(transcript.segments[0])
    starts = [
        index
        for index, (before, word) in enumerate(pairwise(words), 1)
        if ends_a_sentence(before.word) and word.start > before.end
    ]
    runs = (words[first:end] for first, end in pairwise([0, *starts, len(words)]))
    return [Segment("".join(word.word for word in run).strip(), run[0].start, run[-1].end, **figures) for run in runs]
