"""Speech to text, from Python."""

import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import length_hint
from pathlib import Path
from typing import IO, Any, overload

import torch
from numpy.typing import NDArray

from ..checkpoints import Checkpoint
from ..data.audio.decoders import AudioError
from ..data.audio.in_memory import InMemoryAudio
from ..data.audio.waveforms import ArrayClip, Clip, UnusableClip
from ..data.corpora.corpus import Corpus, ReadOptions
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from .loading import Model, recognizer_for
from .options import CTC, DecodingOptions, RunOptions, refuse_unknown
from .pipelines.base import Recognizer
from .pipelines.ctc.search.lexicon import with_language_model
from .transcript import Transcript

Audio = str | os.PathLike[str] | bytes | bytearray | IO[bytes] | NDArray[Any] | torch.Tensor | Mapping[str, Any]
"""One clip. So is a list of samples."""
_JOB = "optimum_gaudi.transcribe(model, inputs, output{})"


class Transcriber:
    """Transcribes files and arrays of any length in batches. Each clip's text is what it would get alone.

    The keywords that are not named here are the flags of `optimum-gaudi transcribe`, such as `batch_size`,
    `language`, `hotwords` and `vad=False`. Those that steer decoding may also be given per call.
    Threads may share a Transcriber.
    """

    def __init__(self, model: Any, feature_extractor: Any, tokenizer: Any, **options: Any) -> None:
        """Use `model` on the device and in the dtype that it has, which must suit `dtype`. It is adapted in place.

        "int8" and "float8" leave its own weights as they are. The latter's measurements are those in its folder.
        """
        if "device" in options:
            raise UsageError("A Transcriber uses the model where it is. Move it with model.to(device) first.")
        run, decoding = RunOptions().updated(options), DecodingOptions().updated(options)
        refuse_unknown(options, "Transcriber")
        self.model, self.feature_extractor, self.tokenizer = model, feature_extractor, tokenizer
        self._pipeline = recognizer_for(model, feature_extractor, tokenizer, run, decoding)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        cache_dir: str | None = None,
        token: str | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> "Transcriber":
        """Load a checkpoint folder or Hub name. `device` and `dtype` are by default the best that is present."""
        checkpoint = Checkpoint(os.fspath(name), cache_dir, token, revision)
        model = Model(checkpoint, RunOptions().updated(options), DecodingOptions().updated(options))
        refuse_unknown(options, "from_pretrained")
        loaded, extractor, tokenizer, run, decoding = model.recognizer_parts()
        return cls(loaded, extractor, tokenizer, **replace(run, device="auto").given(), **decoding.given())

    @overload
    def __call__(self, audio: Audio | Sequence[float], **options: Any) -> str: ...
    @overload
    def __call__(self, audio: Iterable[Audio | Sequence[float]], **options: Any) -> list[str]: ...
    def __call__(self, audio: Any, **options: Any) -> Any:
        """As `transcribe`, but only the text."""
        result: Any = self.transcribe(audio, **options)
        return [transcript.text for transcript in result] if isinstance(result, list) else result.text

    @overload
    def transcribe(self, audio: Audio | Sequence[float], **options: Any) -> Transcript: ...
    @overload
    def transcribe(self, audio: Iterable[Audio | Sequence[float]], **options: Any) -> list[Transcript]: ...
    def transcribe(
        self, audio: Any, *, sampling_rate: int | None = None, channel: int | None = None, **options: Any
    ) -> Any:
        """The `Transcript` of one clip, or a list for several clips or a `datasets.Dataset`. A bad clip raises.

        A clip is a path, a file's bytes, an open file, an array or tensor at `sampling_rate` (by default the
        model's), or a mapping with "array" and "sampling_rate", "bytes" or "path". Channels are mixed down,
        unless `channel` picks one, from 0.
        """
        pipeline, is_single = self._with(options, channel), _is_one_clip(audio)
        clips = list(self._clips([audio] if is_single else audio, sampling_rate, channel))
        transcripts: list[Transcript] = []
        with pipeline.runner.exclusive():
            for result in pipeline.run(clips):
                if isinstance(result, AudioError):
                    place = f"Clip {len(transcripts)} of the list failed, and transcribe_many would go on past it. "
                    raise AudioError(f"{place * (not is_single)}{result}")
                transcripts.append(result)
        return transcripts[0] if is_single else transcripts

    def transcribe_many(
        self,
        clips: Iterable[Audio | Sequence[float]],
        *,
        sampling_rate: int | None = None,
        channel: int | None = None,
        **options: Any,
    ) -> Iterator[Transcript | AudioError]:
        """A `Transcript` or an `AudioError` for each clip, in order. `clips` is read only some batches ahead."""
        if _is_one_clip(clips):
            raise UsageError("transcribe_many takes several clips. Put this one in a list, or call transcribe.")
        return _lazily(self._with(options, channel), self._clips(clips, sampling_rate, channel), length_hint(clips))

    def refresh(self) -> None:
        """Take the model's weights anew, after an edit that torch does not track, such as one through `.data`."""
        with self._pipeline.runner.exclusive():
            self._pipeline.runner.prepare(afresh=True)

    def _with(self, keywords: dict[str, Any], channel: Any) -> Recognizer:
        if channel is not None and not isinstance(channel, numbers.Integral):
            job = _JOB.format(', channel="each"')
            raise UsageError(f"channel is {channel!r}. Give a number from 0, or for every channel call {job}.")
        if not keywords:
            return self._pipeline
        options = self._pipeline.given.updated(keywords)
        refuse_unknown(keywords, "A call")
        if self._pipeline.kind == CTC:
            options = with_language_model(options, Checkpoint(self._pipeline.runner.model.name_or_path))
        return self._pipeline.with_options(options)

    def _clips(self, items: Any, sampling_rate: int | None, channel: int | None) -> Iterable[Clip]:
        if hasattr(items, "with_format") and hasattr(items, "__len__"):
            return Corpus.open(items, ReadOptions(needs=None, channel=channel)).select()
        return self._each_clip(items, sampling_rate, channel)

    def _each_clip(self, items: Any, sampling_rate: int | None, channel: int | None) -> Iterator[Clip]:
        for index, item in enumerate(items):
            try:
                clip = self._clip(item, f"Clip {index}", sampling_rate, channel)
            except UsageError as error:
                clip = UnusableClip(f"Clip {index}", str(error))
            if isinstance(clip, ArrayClip) and not isinstance(items, Sequence):
                clip = replace(clip, frames=clip.frames.copy())  # A generator may fill the same array again.
            yield clip

    def _clip(self, item: Any, name: str, sampling_rate: int | None, channel: int | None) -> Clip:
        if isinstance(item, Mapping):
            if (key := next((key for key in ("array", "bytes", "path") if item.get(key) is not None), None)) is None:
                raise UsageError(f"{name} has the keys {some_of(item)}. Give 'array' and 'sampling_rate', or 'bytes'.")
            item, sampling_rate = item[key], item.get("sampling_rate", sampling_rate)
        if isinstance(item, str | os.PathLike):
            if os.path.isdir(path := Path(item).expanduser()):
                raise UsageError(f"{path} is a folder. Pass its files, or call {_JOB.format('')}.")
            return Utterance(os.fspath(item), str(path), channel=channel)
        if isinstance(item, bytes | bytearray) or (isinstance(item, memoryview) and item.format == "B"):
            return Utterance(name, InMemoryAudio(bytes(item), name), channel=channel)
        if hasattr(item, "read"):
            return Utterance(name, InMemoryAudio.of_file(item, name), channel=channel)
        rate = self.feature_extractor.sampling_rate if sampling_rate is None else sampling_rate
        return ArrayClip.from_array(name, item, rate, channel)


def _is_one_clip(audio: Any) -> bool:
    if isinstance(audio, list | tuple):
        return len(audio) > 0 and (isinstance(audio[0], numbers.Real) or getattr(audio[0], "ndim", None) == 0)
    if hasattr(audio, "with_format"):
        return False
    is_samples = hasattr(audio, "__array__") and getattr(getattr(audio, "dtype", None), "kind", "f") not in "OUT"
    is_file = isinstance(audio, str | bytes | bytearray | memoryview | Mapping) or hasattr(audio, "read")
    return is_samples or is_file or not isinstance(audio, Iterable)


class _UntilItFails:
    """If the caller's own iterable fails, the clips that it gave before that still get their results."""

    def __init__(self, clips: Iterable[Clip], expected: int) -> None:
        self._clips, self._expected, self.failures = clips, expected, list[Exception]()

    def __length_hint__(self) -> Any:
        return self._expected or NotImplemented

    def __iter__(self) -> Iterator[Clip]:
        try:
            yield from self._clips
        except Exception as error:
            self.failures.append(error)


def _lazily(pipeline: Recognizer, clips: Iterable[Clip], expected: int) -> Iterator[Transcript | AudioError]:
    guarded = _UntilItFails(clips, expected)
    yield from pipeline.run(clips if isinstance(clips, Sequence) else guarded)
    if guarded.failures:
        raise guarded.failures.pop()
