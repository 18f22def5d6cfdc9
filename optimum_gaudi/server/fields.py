"""What a request asks for."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import some_of
from ..inference.options import DecodingOptions
from .errors import Refusal

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_LISTS = ("languages", "keywords", "hotwords", "timestamp_granularities")
_SINGLE = ("language", "prompt", "response_format", "temperature", "stream", "chunking_strategy")
_WITHOUT_EFFECT = ("model", "user", "file")
_OPEA_FIELDS = ("language", "prompt", "model")
_NO_SPEAKERS = "This server does not tell speakers apart."
_WHY_NOT = {
    "include": "This server gives no log probabilities of tokens. verbose_json has those of segments.",
    "known_speaker_names": _NO_SPEAKERS,
    "known_speaker_references": _NO_SPEAKERS,
    "chunking_strategy": "This server's voice detection takes no settings. Send chunking_strategy=auto, or none.",
}
_MOST_LANGUAGES = 100


@dataclass(frozen=True)
class Ask:
    options: DecodingOptions
    languages: tuple[str, ...] = ()
    format: str = "json"
    streams: bool = False
    wants_words: bool = False
    wants_segments: bool = True
    is_translation: bool = False
    warnings: list[str] = field(default_factory=list)
    """A sentence on each hint that could not be used."""

    @classmethod
    def of(cls, fields: Iterable[tuple[str, Any]], defaults: DecodingOptions, is_translation: bool) -> "Ask":
        given = _grouped(fields)
        format = _choice(given, "response_format", _FORMATS)
        streams = _choice(given, "stream", ("false", "true")) == "true"
        _choice(given, "chunking_strategy", ("auto",))
        if streams and format not in ("json", "text"):
            raise Refusal(f"A stream is plain text, not {format}. Drop stream or response_format.", "stream")
        grains = set(given[name := "timestamp_granularities"])
        if grains - {"word", "segment"}:
            raise Refusal(f"{name} has an unknown value. Send word, segment or both.", name)
        if "word" in grains and format != "verbose_json":
            raise Refusal("Word times come only with response_format=verbose_json. Add that.", name)
        languages = tuple(dict.fromkeys(each.strip() for each in given["language"] or given["languages"]))
        if len(languages) > _MOST_LANGUAGES:
            raise Refusal(f"There are more than {_MOST_LANGUAGES} languages. Send fewer, or none.", "languages")
        wants_words = "word" in grains or (defaults.word_timestamps and not grains)
        temperature = _temperature(given["temperature"])
        options = replace(
            defaults,
            task="translate" if is_translation else defaults.task,
            timestamps=defaults.timestamps or format in ("srt", "vtt"),
            temperature=temperature or defaults.temperature,
            beam_size=None,  # The decoder's own are fixed, and only temperature 0 uses them.
            prompt=given["prompt"][0] if given["prompt"] else defaults.prompt,
            hotwords=given["keywords"] + given["hotwords"] or defaults.hotwords,
            word_timestamps=wants_words or defaults.word_timestamps,
        )
        return cls(options, languages, format, streams, wants_words, grains != {"word"}, is_translation)


def opea_request(body: bytes, defaults: DecodingOptions) -> tuple[bytes, Ask]:
    """The audio, and the rest. OPEA's applications pass on whatever fields their own request had."""
    try:
        fields = json.loads(body)
        text = "".join(fields.pop("audio").split())
        audio = base64.b64decode(re.sub(r"^data:[^,]{0,100},", "", text), validate=True)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Refusal('Send JSON of the form {"audio": "<an audio file in base64>"}.', "audio") from None
    given = {name: value for name, value in fields.items() if value not in (None, "", [])}
    ask = Ask.of([(name, value) for name, value in given.items() if name in _OPEA_FIELDS], defaults, False)
    if unused := [ascii(name[:50]) for name in given if name not in _OPEA_FIELDS]:
        ask.warnings.append(f"This route takes only audio, language and prompt, so it did not use {some_of(unused)}.")
    return audio, ask


def _grouped(fields: Iterable[tuple[str, Any]]) -> dict[str, list[str]]:
    """An empty field counts as not sent, and a list's brackets may be left out."""
    given = defaultdict(list)
    for spelled, value in fields:
        name = spelled.removesuffix("[]")
        if (name, value) == ("chunking_strategy[type]", "server_vad") or name in _WITHOUT_EFFECT or value == "":
            continue
        if name not in (*_LISTS, *_SINGLE):
            stem = name.partition("[")[0][:50]
            raise Refusal(_WHY_NOT.get(stem, f"The field {name[:50]!a} is not one that this server honours. Drop it."))
        if not isinstance(value, str):
            raise Refusal(f"{name} is not text. Send it as a plain field.", name)
        given[name].append(value)
        if name in _SINGLE and len(set(given[name])) > 1:
            raise Refusal(f"{name} has several values. Send one.", name)
    return given


def _choice(given: dict[str, list[str]], name: str, choices: tuple[str, ...]) -> str:
    """The first is the default."""
    if (value := given[name][0].strip().lower() if given[name] else choices[0]) not in choices:
        cause = _NO_SPEAKERS if value == "diarized_json" else f"{name} cannot be {value[:50]!r}."
        raise Refusal(f"{cause} Choose {', '.join(choices)}.", name)
    return value


def _temperature(values: list[str]) -> float:
    try:
        if 0 <= (temperature := float(values[0] if values else 0)) <= 1:
            return temperature
    except ValueError:
        pass
    raise Refusal("The temperature is not a number from 0 to 1. Send one, or none.", "temperature")
