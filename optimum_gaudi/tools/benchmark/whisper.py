"""The contenders with Whisper. All decode greedily, are told --language, and keep their other defaults."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

from ...data.audio.waveforms import load
from ...data.utterance import Utterance
from .transcription import OURS
from .workload import RATE, Contender, Workload, describe_streams

_STOCK_ROWS = 8


class _Stock(Contender):
    def __init__(self, workload: Workload, dtype: str) -> None:
        options, self._clips = workload.options, workload.clips
        self._processor, self._language = AutoProcessor.from_pretrained(options.model), options.language
        model = WhisperForConditionalGeneration.from_pretrained(options.model)
        self._model = model.to(options.device, getattr(torch, dtype))

    def warm_up(self) -> str:
        return super().warm_up() or f"batches of {min(_STOCK_ROWS, len(self._clips))}"

    def run(self) -> list[str]:
        texts, extractor = [], self._processor.feature_extractor
        for first in range(0, len(self._clips), _STOCK_ROWS):
            audio = [load(clip, RATE) for clip in self._clips[first : first + _STOCK_ROWS]]
            is_long = max(map(len, audio)) > extractor.n_samples
            whole = {"truncation": False, "padding": "longest"} if is_long else {}
            inputs = extractor(audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
            inputs = inputs.to(self._model.device, self._model.dtype)
            tokens = self._model.generate(**inputs, language=self._language, return_timestamps=is_long)
            texts += self._processor.batch_decode(tokens, skip_special_tokens=True)
        return texts


class _FasterWhisper(Contender):
    def __init__(self, workload: Workload, batched: bool) -> None:
        peer, folder = import_module("faster_whisper"), workload.scratch / "ctranslate2"
        if not folder.exists():
            import_module("ctranslate2").converters.TransformersConverter(workload.options.model).convert(str(folder))
            processor = AutoProcessor.from_pretrained(workload.options.model)
            processor.feature_extractor.save_pretrained(folder)
            processor.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        # Its workers take whole files, so one recording gets all cores.
        self._streams = torch.get_num_threads() if len(workload.clips) >= 2 * torch.get_num_threads() else 1
        threads = {"cpu_threads": torch.get_num_threads() // self._streams, "num_workers": self._streams}
        model = peer.WhisperModel(str(folder), "cpu", compute_type="int8", **threads)
        self._model: Any = peer.BatchedInferencePipeline(model) if batched else model
        self._clips, self._language = workload.clips, workload.options.language

    def warm_up(self) -> str:
        return super().warm_up() or describe_streams(self._streams)

    def run(self) -> list[str]:
        with ThreadPoolExecutor(self._streams) as pool:
            return list(pool.map(self._transcribe, self._clips))

    def _transcribe(self, clip: Utterance) -> str:
        segments, _ = self._model.transcribe(load(clip, RATE), self._language, beam_size=1)
        return "".join(segment.text for segment in segments)


CONTENDERS: dict[str, Callable[[Workload], Contender]] = OURS | {
    "stock bf16": partial(_Stock, dtype="bfloat16"),
    "stock fp32": partial(_Stock, dtype="float32"),
    "faster-whisper int8, sequential": partial(_FasterWhisper, batched=False),
    "faster-whisper int8, batched": partial(_FasterWhisper, batched=True),
}


def joined(clips: Sequence[Utterance], minutes: float, file: Path) -> Utterance:
    """The first clips as one recording of at least that length, or all of them."""
    count = int(np.searchsorted(np.cumsum([clip.duration for clip in clips]), 60 * minutes)) + 1
    with soundfile.SoundFile(file, "w", RATE, 1, "PCM_16") as recording:
        for clip in clips[:count]:
            recording.write(load(clip, RATE))
    text = " ".join(clip.text or "" for clip in clips[:count])
    whole = Utterance(file.stem, str(file), text, stated_duration=recording.frames / RATE)
    whole.trust_stated_duration()  # The report is made when the file is gone.
    return whole
