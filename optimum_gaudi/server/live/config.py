"""What a client sets with `session.update`. What only tunes OpenAI's service is accepted, as frameworks send it."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from ...inference.segmenters.turns import Detection
from ...models.silero import RATE
from ..errors import APIError

# At OpenAI these have no voice detection, so their clients commit without saying so.
_WITHOUT_DETECTION = ("gpt-live-transcribe", "gpt-realtime-whisper")
_MOST_LANGUAGES = 100


class _Format(BaseModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[24_000, 8000] | None = None


class _Transcription(BaseModel):
    model: str | None = Field(default=None, max_length=500)
    language: str | None = Field(default=None, max_length=100)
    languages: list[str] | None = Field(default=None, max_length=_MOST_LANGUAGES)
    prompt: str | None = Field(default=None, max_length=100_000)
    keywords: list[str] | None = None


class _Detection(BaseModel):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=5000)
    silence_duration_ms: int = Field(default=500, ge=0, le=20_000)


class _Input(BaseModel):
    format: _Format = _Format()
    transcription: _Transcription = _Transcription()
    turn_detection: _Detection | None = _Detection()


class _Audio(BaseModel):
    input: _Input = _Input()


class Config(BaseModel):
    type: Literal["transcription"] = "transcription"
    audio: _Audio = _Audio()

    @classmethod
    def first(cls, model: str | None) -> "Config":
        return cls().updated({"audio": {"input": {"transcription": {"model": model}}}}, [])

    def updated(self, given: Any, warnings: list[str]) -> "Config":
        """A field that is left out keeps its value. `warnings` gets a sentence on each thing that is not honoured."""
        try:
            new = Config.model_validate(_merged(self.model_dump(), given))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, ["session", *first["loc"]]))
            raise APIError(f"{place} is wrong: {first['msg']}.", place, code="invalid_value") from None
        own, told = new.audio.input, (given.get("audio") or {}).get("input") or {}
        if "rate" in (told.get("format") or {}) and own.format.rate not in (None, _rate_of(own.format.type)):
            message = f"{own.format.type} has {_rate_of(own.format.type)} Hz. Resample the audio."
            raise APIError(message, "session.audio.input.format.rate", code="invalid_value")
        named = told.get("transcription") or {}
        if named.get("model") in _WITHOUT_DETECTION and named["model"] != self.audio.input.transcription.model:
            own.turn_detection = own.turn_detection if "turn_detection" in told else None
        if named.get("languages") and not named.get("language"):
            own.transcription.language = None
        if own.turn_detection and own.turn_detection.type == "semantic_vad":
            own.turn_detection.type = "server_vad"
            warnings.append("This server ends a turn by a pause alone, so semantic_vad is taken for server_vad.")
        if given.get("include"):
            warnings.append("This server gives no log probabilities.")
        return new

    @property
    def format(self) -> str:
        return self.audio.input.format.type

    @property
    def detection(self) -> Detection | None:
        if (own := self.audio.input.turn_detection) is None:
            return None
        return Detection(own.threshold, own.prefix_padding_ms * RATE // 1000, own.silence_duration_ms * RATE // 1000)

    @property
    def options(self) -> dict[str, Any]:
        """The decoding options that replace the server's own."""
        own = self.audio.input.transcription
        options = {"language": own.language, "languages": None if own.language else own.languages}
        return {
            name: value for name, value in (options | {"prompt": own.prompt, "hotwords": own.keywords}).items() if value
        }

    def as_shown(self) -> dict[str, Any]:
        shown = self.model_dump()
        shown["audio"]["input"]["format"]["rate"] = _rate_of(self.format)
        return shown


def _rate_of(format: str) -> int:
    return 24_000 if format == "audio/pcm" else 8000


def _merged(old: Any, new: Any, name: str = "") -> Any:
    """A null is a value for voice detection and for what a transcription is told. Elsewhere it changes nothing."""
    if not isinstance(new, dict):
        return (
            old if new is None and name and name != "turn_detection" and old is not None and not _is_told(name) else new
        )
    old = old if isinstance(old, dict) else _Detection().model_dump() if name == "turn_detection" else {}
    return old | {key: _merged(old[key], value, key) for key, value in new.items() if key in old} if old else new


def _is_told(name: str) -> bool:
    return name in _Transcription.model_fields
