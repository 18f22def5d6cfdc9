"""What the other contenders in transcription share."""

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

    def warm_up(self) -> str:
        return super().warm_up() or "one clip at a time"

    def run(self) -> list[str]:
        order, texts = np.argsort([clip.duration for clip in self._clips]), dict[int, str]()
        for first in range(0, len(order), self.rows):
            members = order[first : first + self.rows].tolist()
            audio = [load(self._clips[index], RATE) for index in members]
            inputs = self._processor.feature_extractor(audio, sampling_rate=RATE, return_tensors="np", **self.padding)
            texts.update(zip(members, self._processor.batch_decode(self._predict(dict(inputs))), strict=True))
        return [texts[index] for index in range(len(order))]

    def _predict(self, inputs: dict[str, Any]) -> Any:
        raise NotImplementedError
