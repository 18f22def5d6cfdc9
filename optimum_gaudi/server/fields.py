"""What a request asks for."""

import base64
import json
import re
from argparse import ArgumentTypeError
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Any

from ..errors import some_of
from ..inference.options import CHANNELS, DecodingOptions
from .errors import APIError

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json", "diarized_json")
_OPTIONS = {name: option for name, option in DecodingOptions.declared().items() if option.served}
_FIELDS = {"timestamp_granularities": True, "response_format": False, "stream": False, "chunking_strategy": False}
_FIELDS |= {each: getattr(DecodingOptions, name) == () for name in _OPTIONS for each in _OPTIONS[name].served}
"""Each that is honoured, and whether it is a list."""
_WITHOUT_EFFECT = ("model", "user", "file")
_OPEA_FIELDS = ("language", "prompt", "model")
_NO_SPEAKERS = "This server tells speakers apart by their channels only, and calls them A, B and so on."
_WHY_NOT = {
    "include": "This server gives no log probabilities of tokens. verbose_json has those of segments.",
    "known_speaker_names": _NO_SPEAKERS,
    "known_speaker_references": _NO_SPEAKERS,
    "chunking_strategy": "This server's voice detection takes no settings. Send chunking_strategy=auto, or none.",
}
_MOST_LANGUAGES = 100


@dataclass(frozen=True)
class Fields:
    options: dict[str, Any]
    """The decoding options that replace the server's own."""
    format: str = "json"
    streams: bool = False
    wants_words: bool = False
    wants_segments: bool = True
    is_translation: bool = False
    warnings: list[str] = field(default_factory=list)
    """A sentence on each hint that could not be used."""

    @classmethod
    def of(cls, fields: Iterable[tuple[str, Any]], defaults: DecodingOptions, is_translation: bool) -> "Fields":
        given = _grouped(fields)
        format = _choice(given, "response_format", _FORMATS)
        streams = _choice(given, "stream", ("false", "true")) == "true"
        _choice(given, "chunking_strategy", ("auto",))
        if streams and format not in ("json", "text", "diarized_json"):
            raise APIError(f"A stream is plain text, not {format}. Drop stream or response_format.", "stream")
        grains = set(given[name := "timestamp_granularities"])
        if grains - {"word", "segment"}:
            raise APIError(f"{name} has an unknown value. Send word, segment or both.", name)
        if "word" in grains and format != "verbose_json":
            raise APIError("Word times come only with response_format=verbose_json. Add that.", name)
        options = _options(given) | ({"task": "translate"} if is_translation else {})
        if wants_words := "word" in grains or (defaults.word_timestamps and not grains):
            options["word_timestamps"] = True
        if format in ("srt", "vtt"):
            options["timestamps"] = True
        if format == "diarized_json":
            options["speakers"] = CHANNELS
        return cls(options, format, streams, wants_words, grains != {"word"}, is_translation)


def _options(given: dict[str, list[str]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, option in _OPTIONS.items():
        if values := [value for each in option.served for value in given[each]]:
            is_switch = isinstance(getattr(DecodingOptions, name), bool)
            parse = (lambda text: json.loads(text.lower())) if is_switch else option.argument.get("type", str)
            try:
                options[name] = values if _FIELDS[option.served[0]] else parse(values[0].strip())
            except (ValueError, ArgumentTypeError):
                raise APIError(f"{name} cannot be {values[0][:50]!r}. Send a plain value, or none.", name) from None
    temperature, *more = options.pop("temperature", None) or [0]
    if more or not 0 <= temperature <= 1:
        raise APIError("The temperature is not a number from 0 to 1. Send one, or none.", "temperature")
    if len(options.get("languages", ())) > _MOST_LANGUAGES:
        raise APIError(f"There are more than {_MOST_LANGUAGES} languages. Send fewer, or none.", "languages")
    if "language" in options:
        options.pop("languages", None)
    return options | ({"temperature": temperature} if temperature else {})  # As at OpenAI, 0 means the fallback.


def opea_request(file: IO[bytes], defaults: DecodingOptions) -> Fields:
    """Puts the audio in place of the JSON in `file`. OPEA's applications pass on whatever their own request had."""
    try:
        file.seek(0)
        fields = json.load(file)
        text = "".join(fields.pop("audio").split())
        audio = base64.b64decode(re.sub(r"^data:[^,]{0,100},", "", text), validate=True)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise APIError('Send JSON of the form {"audio": "<an audio file in base64>"}.', "audio") from None
    given = {name: value for name, value in fields.items() if value not in (None, "", [])}
    asked = Fields.of([(name, value) for name, value in given.items() if name in _OPEA_FIELDS], defaults, False)
    if unused := [ascii(name[:50]) for name in given if name not in _OPEA_FIELDS]:
        asked.warnings.append(f"This route takes only audio, language and prompt, so it did not use {some_of(unused)}.")
    file.seek(0)
    file.write(audio)
    file.truncate()
    return asked


def _grouped(fields: Iterable[tuple[str, Any]]) -> dict[str, list[str]]:
    """An empty field counts as not sent, and a list's brackets may be left out."""
    given = defaultdict(list)
    for spelled, value in fields:
        name = spelled.removesuffix("[]")
        if (name, value) == ("chunking_strategy[type]", "server_vad") or name in _WITHOUT_EFFECT or value == "":
            continue
        if name not in _FIELDS:
            stem = name.partition("[")[0][:50]
            raise APIError(_WHY_NOT.get(stem, f"The field {name[:50]!a} is not one that this server honours. Drop it."))
        if not isinstance(value, str):
            raise APIError(f"{name} is not text. Send it as a plain field.", name)
        given[name].append(value)
        if not _FIELDS[name] and len(set(given[name])) > 1:
            raise APIError(f"{name} has several values. Send one.", name)
    return given


def _choice(given: dict[str, list[str]], name: str, choices: tuple[str, ...]) -> str:
    """The first is the default."""
    if (value := given[name][0].strip().lower() if given[name] else choices[0]) not in choices:
        raise APIError(f"{name} cannot be {value[:50]!r}. Choose {', '.join(choices)}.", name)
    return value
