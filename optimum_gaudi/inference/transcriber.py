"""Speech to text."""

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from ..adapter import ensure_adapted
from ..backends import select_backend
from ..checkpoints import Checkpoint
from ..data.audio.decoders import AudioError
from ..data.audio.held import HeldAudio
from ..data.audio.waveforms import ArrayClip, Clip
from ..data.corpora.corpus import Corpus, ReadOptions
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..execution.plan import ExecutionPlan
from ..execution.runner import Runner
from ..models.port import static_head
from .ctc.engine import CTCEngine
from .ctc.search.lexicon import with_language_model
from .engine import Engine
from .measuring import Calibration
from .options import DecodingOptions
from .precision import Precision
from .transcript import Transcript
from .whisper.engine import WhisperEngine

_ENGINES: dict[str, Any] = {"ctc": CTCEngine, "seq2seq": WhisperEngine}


class Transcriber:
    """Transcribes files and arrays of any length in batches. Each clip's text is what it would get alone.

    Threads may share one. Their calls take turns.
    """

    def __init__(
        self,
        model: Any,
        feature_extractor: Any,
        tokenizer: Any,
        *,
        batch_size: int | None = None,
        graphs: bool = True,
        cuda_graphs: bool = False,
        window_seconds: float | None = None,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = False,
        dtype: str | torch.dtype | None = None,
        fp8_target: str | None = None,
        vad: bool = True,
        temperature: float | Sequence[float] | None = None,
        beam_size: int | None = None,
        prompt: str | None = None,
        hotwords: str | Sequence[str] | None = None,
        word_timestamps: bool = False,
        lm: str | os.PathLike[str] | None = None,
        lm_weight: float | None = None,
        word_bonus: float | None = None,
    ) -> None:
        """Use `model` on the device and in the dtype that it has, which must suit `dtype`. It is adapted in place.

        "int8" and "float8" leave its own weights as they are. The latter's measurements are those in its folder.
        """
        options = DecodingOptions(
            window_seconds, language, task, timestamps, vad, temperature, beam_size, prompt, hotwords, word_timestamps
        )
        options = replace(options, lm=lm, lm_weight=lm_weight, word_bonus=word_bonus)
        ensure_adapted(model)
        self.model, self.feature_extractor, self.tokenizer = model, feature_extractor, tokenizer
        if (head := static_head(model)) is None or head.task not in _ENGINES:
            raise UsageError(f"{type(model).__name__} cannot transcribe. Pass Whisper, or a model with a CTC head.")
        if head.task == "ctc":
            options = with_language_model(options, Checkpoint(head.name_or_path))
        plan = ExecutionPlan.for_inference(model.device, graphs, cuda_graphs)
        precision: Any = dtype
        if not isinstance(precision, Precision):
            home = Checkpoint(head.name_or_path) if head.name_or_path else None
            precision = Precision.choose(plan.backend, dtype, fp8_target, home)
        runner = Runner(head, replace(plan, layers=precision.layers_for(head)))
        frontend = head.port.frontend(head.config, feature_extractor)
        self._engine: Engine[Transcript] = _ENGINES[head.task](runner, frontend, tokenizer, batch_size, options)
        if precision.config.measures and precision.config.file:
            self._engine.measure = Calibration(self._engine, precision.config.file)

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        batch_size: int | None = None,
        graphs: bool = True,
        cuda_graphs: bool = False,
        window_seconds: float | None = None,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = False,
        cache_dir: str | None = None,
        token: str | None = None,
        revision: str | None = None,
        fp8_target: str | None = None,
        vad: bool = True,
        temperature: float | Sequence[float] | None = None,
        beam_size: int | None = None,
        prompt: str | None = None,
        hotwords: str | Sequence[str] | None = None,
        word_timestamps: bool = False,
        lm: str | os.PathLike[str] | None = None,
        lm_weight: float | None = None,
        word_bonus: float | None = None,
    ) -> "Transcriber":
        """Load a checkpoint folder or Hub name.

        `device` is "auto", "hpu", "cuda" or "cpu". `dtype` is "float32", "bfloat16", "int8" on a CPU, "float8" for a
        calibrated checkpoint, or "auto", which is bf16 where the hardware has it natively. Off a card, "float8" is
        emulated for `fp8_target`, "gaudi2" or "gaudi3". By default the batch size suits the device. With
        `graphs=False` a card neither captures graphs nor compiles; with `cuda_graphs` a GPU captures them.
        Clips longer than `window_seconds` are heard in windows of that length; by default those over 40 s are, in
        windows of 8 s. `language` picks an MMS adapter, or spares Whisper its detection. `task` and segment
        `timestamps` are Whisper's, and so are these: `vad` leaves out what is not speech. `temperature` lists those to
        try in turn for a window that fails, and one value means no fallback. `prompt` and `hotwords` precede every
        window. `word_timestamps` fills in `words`. A CTC model takes `hotwords` and `beam_size` too, and an n-gram
        model's file as `lm`, or "auto" for the checkpoint's own, with `lm_weight` and `word_bonus`.
        """
        kind = str(device).partition(":")[0]
        backend = select_backend(kind)
        checkpoint = Checkpoint(os.fspath(name), cache_dir, token, revision)
        precision = Precision.choose(backend, dtype, fp8_target, checkpoint)
        config = checkpoint.config()
        recognition = checkpoint.port(config).recognition_task
        adapter = language if recognition == "ctc" else None
        if recognition == "ctc":  # Here, where the revision is known, and before the weights are loaded.
            chosen = with_language_model(DecodingOptions(lm=lm, lm_weight=lm_weight, word_bonus=word_bonus), checkpoint)
            lm, lm_weight, word_bonus = chosen.lm, chosen.lm_weight, chosen.word_bonus
        tokenizer, feature_extractor = checkpoint.tokenizer(adapter), checkpoint.feature_extractor()
        model, missing = checkpoint.model(recognition, config)
        if missing:
            raise UsageError(f"{name} lacks the weights {some_of(missing)}. Fine-tune it with optimum-gaudi finetune.")
        if adapter is not None:
            checkpoint.load_adapter(model, adapter)
        model = model.to(backend.device if kind == "auto" else device, precision.weights)
        return cls(
            model,
            feature_extractor,
            tokenizer,
            batch_size=batch_size,
            graphs=graphs,
            cuda_graphs=cuda_graphs,
            window_seconds=window_seconds,
            language=language,
            task=task,
            timestamps=timestamps,
            vad=vad,
            temperature=temperature,
            beam_size=beam_size,
            prompt=prompt,
            hotwords=hotwords,
            word_timestamps=word_timestamps,
            lm=lm,
            lm_weight=lm_weight,
            word_bonus=word_bonus,
            dtype=cast(str, precision),  # Chosen already, and with this revision's measurements.
        )

    def __call__(self, audio: Any, *, sampling_rate: int | None = None, channel: int | None = None) -> Any:
        """The text of one clip, or a list of texts for a list of clips or a `datasets.Dataset`.

        A clip is a path, a file's bytes, an open file, an array or tensor at `sampling_rate` (by default the
        model's), or a mapping with "array" and "sampling_rate", "bytes" or "path". Channels are mixed down,
        unless `channel` picks one, from 0.
        """
        result = self.transcribe(audio, sampling_rate=sampling_rate, channel=channel)
        return [transcript.text for transcript in result] if isinstance(result, list) else result.text

    def transcribe(
        self, audio: Any, *, sampling_rate: int | None = None, channel: int | None = None
    ) -> Transcript | list[Transcript]:
        """As calling it, but each result has `text`, `duration` and timed `words`, or from Whisper `segments`."""
        clips: list[Any]
        if hasattr(audio, "with_format"):
            single, clips = False, Corpus.open(audio, ReadOptions(needs=None, channel=channel)).select()
        else:
            single = not isinstance(audio, list | tuple) or (len(audio) > 0 and _is_sample(audio[0]))
            items = enumerate([audio] if single else audio)
            clips = [self._as_clip(item, index, sampling_rate, channel) for index, item in items]
        transcripts = []
        with self._engine.runner.exclusive():
            for result in self._engine.run(clips):
                if isinstance(result, AudioError):
                    raise result
                transcripts.append(result)
        return transcripts[0] if single else transcripts

    def refresh(self) -> None:
        """Take the model's weights anew, after an edit that torch does not track, such as one through `.data`."""
        with self._engine.runner.exclusive():
            self._engine.runner.prepare(afresh=True)

    def _as_clip(self, item: Any, index: int, sampling_rate: int | None, channel: int | None) -> Clip:
        name = f"Clip {index}"
        if isinstance(item, Mapping):
            if (key := next((key for key in ("array", "bytes", "path") if item.get(key) is not None), None)) is None:
                raise UsageError(f"{name} has the keys {some_of(item)}. Give 'array' and 'sampling_rate', or 'bytes'.")
            item, sampling_rate = item[key], item.get("sampling_rate", sampling_rate)
        if isinstance(item, str | os.PathLike):
            return Utterance(os.fspath(item), str(Path(item).expanduser()), channel=channel)
        if isinstance(item, bytes | bytearray) or (isinstance(item, memoryview) and item.format == "B"):
            return Utterance(name, HeldAudio(bytes(item), name), channel=channel)
        if hasattr(item, "read"):
            return Utterance(name, HeldAudio.of_file(item, name), channel=channel)
        rate = self.feature_extractor.sampling_rate if sampling_rate is None else sampling_rate
        return ArrayClip.from_array(name, item, rate, channel)


def _is_sample(item: Any) -> bool:
    return isinstance(item, numbers.Real) or getattr(item, "ndim", None) == 0
