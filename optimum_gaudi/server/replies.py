"""A transcript in OpenAI's formats."""

import json
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import regex
from starlette.responses import JSONResponse, Response

from ..data.utterance import Utterance
from ..inference.jobs.formats import as_written, cues, render
from ..inference.sharing import Line
from ..inference.transcript import Segment, Transcript, join_words
from ..models.whisper.prompts import name_of_code
from .fields import Ask

_OUTER_MARKS = regex.compile(r"^[\p{P}--[%#&@'\-]]+|[\p{P}--[%#&@']]+$", regex.V1)
_ENDS_A_SENTENCE = regex.compile(r"[.?!\u3002\uff1f\uff01\u0964\u061f][\p{Pe}\p{Pf}\"']*$")
_NEUTRAL = {"temperature": 0.0, "avg_logprob": 0.0, "compression_ratio": 1.0, "no_speech_prob": 0.0}


def reply(ask: Ask, clip: Utterance, transcript: Transcript, line: Line) -> Response:
    if ask.format in ("text", "srt", "vtt"):
        text = render("txt" if ask.format == "text" else ask.format, clip, None, transcript)
        return Response(
            text, headers=headers_for(ask, clip), media_type="text/vtt" if ask.format == "vtt" else "text/plain"
        )
    body: dict[str, Any] = {"text": transcript.text}
    if ask.format == "verbose_json":
        body |= _verbose(ask, transcript, line)
    elif transcript.language and not ask.is_translation:
        body["languages"] = [{"code": transcript.language}]
    if not ask.is_translation:
        body["usage"] = {"type": "duration", "seconds": math.ceil(transcript.duration)}
    return JSONResponse(body | warnings_of(ask, clip), headers=headers_for(ask, clip))


def warnings_of(ask: Ask, clip: Utterance) -> dict[str, list[str]]:
    warnings = [*clip.repairs.values(), *ask.warnings]
    return {"warnings": warnings} if warnings else {}


def headers_for(ask: Ask, clip: Utterance) -> dict[str, str]:
    warnings = warnings_of(ask, clip).get("warnings")
    return {"x-audio-warnings": json.dumps(warnings)} if warnings else {}


def event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _verbose(ask: Ask, transcript: Transcript, line: Line) -> dict[str, Any]:
    is_english = ask.options.task == "translate" or (transcript.segments is not None and not transcript.language)
    language = "en" if is_english else transcript.language or line.language or "unknown"
    body: dict[str, Any] = {
        "task": ask.options.task or "transcribe",
        "language": name_of_code(language),
        "duration": transcript.duration,
        "skipped": transcript.skipped,
    }
    if ask.wants_segments:
        body["segments"] = [
            {"id": number, "seek": 0, "start": round(segment.start, 3), "end": round(segment.end, 3)}
            | {"text": f" {segment.text}", "tokens": line.tokens_of(f" {segment.text}"), **_NEUTRAL, **vars(segment)}
            for number, segment in enumerate(_segments(transcript))
        ]
    if ask.wants_words:
        body["words"] = [
            {"word": _OUTER_MARKS.sub("", word) or word, "start": round(start, 3), "end": round(end, 3)}
            | {"confidence": round(confidence, 3)}
            for word, start, end, confidence in transcript.words
        ]
    return body


def _segments(transcript: Transcript) -> Sequence[Segment]:
    """Whisper hears a short clip as one. Its words' times divide it into sentences."""
    if transcript.segments is None:
        return [Segment(join_words(cue.lines), cue.start, cue.end) for cue in cues(transcript)]
    if len(transcript.segments) != 1 or not transcript.words:
        return transcript.segments
    words, figures = as_written(transcript), vars(transcript.segments[0])
    starts = [
        index
        for index, (before, word) in enumerate(pairwise(words), 1)
        if _ENDS_A_SENTENCE.search(before.word) and word.start > before.end
    ]
    runs = (words[first:end] for first, end in pairwise([0, *starts, len(words)]))
    return [
        Segment("".join(word.word for word in run).strip(), run[0].start, run[-1].end).with_figures(**figures)
        for run in runs
    ]
