"""What the other contenders in transcription share."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
from transformers import AutoProcessor

from ...data.audio.waveforms import load
from .workload import RATE, Contender, Workload


class Peer(Contender):
    """transformers' processor around some runtime, on clips sorted by length."""

    def __init__(self, workload: Workload) -> None:
        self._clips, self._processor = workload.clips, AutoProcessor.from_pretrained(workload.options.model)
        self.rows, self.padding = 1, dict[str, Any](padding=True)
        self.streams = 1
        """How many clips are under way at once, each in a thread. The runtimes release the GIL."""

    def warm_up(self) -> str:
        return super().warm_up() or "one clip at a time"

    def run(self) -> list[str]:
        order = np.argsort([-clip.duration for clip in self._clips]).tolist()
        batches = [order[max(end - self.rows, 0) : end] for end in range(len(order), 0, -self.rows)][::-1]
        with ThreadPoolExecutor(self.streams) as pool:
            results = (pool.map if self.streams > 1 else map)(self._transcribe, batches)
            texts = dict(zip(order, chain.from_iterable(results), strict=True))
        return [texts[index] for index in range(len(order))]

    def _transcribe(self, members: list[int]) -> list[str]:
        audio = [load(self._clips[index], RATE) for index in members]
        inputs = self._processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="np", **self.padding)
        return self._processor.batch_decode(self._predict(dict(inputs)))

    def _predict(self, inputs: dict[str, Any]) -> Any:
        raise NotImplementedError
