"""How audio becomes a model's inputs, and its samples become frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor


def normalize(waveform: NDArray[Any]) -> NDArray[Any]:
    """Zero mean and unit variance over the clip's own samples, with the feature extractor's epsilon."""
    if waveform.size == 0:
        return waveform
    centred = waveform - waveform.mean()
    centred /= np.sqrt(np.square(centred).mean() + np.float32(1e-7))
    return centred


@dataclass(frozen=True)
class Frontend:
    """This one passes the waveform on. A port's subclass says how its model differs.

    An input is `[B, positions, ...]`, padded along the positions, with an `attention_mask` `[B, positions]`.
    """

    config: Any = None
    extractor: Any = None
    """transformers' feature extractor. Lengths need only the config."""

    input_name: ClassVar[str] = "input_values"
    processor_name: ClassVar[str] = "Wav2Vec2Processor"
    samples_per_position: ClassVar[int] = 1
    has_fixed_window: ClassVar[bool] = False
    """If so, every input holds `window` samples, and only rows and tokens are padded."""

    @property
    def sampling_rate(self) -> int:
        return 16_000 if self.extractor is None else self.extractor.sampling_rate

    @property
    def window(self) -> int:
        return self.extractor.n_samples

    @property
    def samples_per_frame(self) -> int:
        return self.samples_per_position

    def processor(self, tokenizer: Any) -> Any:
        """What is saved beside a model that writes text."""
        return getattr(transformers, self.processor_name)(feature_extractor=self.extractor, tokenizer=tokenizer)

    def features(self, waveform: NDArray[Any]) -> NDArray[Any]:
        """One clip's input `[positions, ...]`. It sees no neighbour and no padding, and the clip may be empty."""
        return normalize(waveform) if self.extractor is not None and self.extractor.do_normalize else waveform

    def positions(self, samples: Any) -> Any:
        """The length of `features` for so many samples, which may be a tensor."""
        return samples // self.samples_per_position

    def frames(self, positions: Tensor) -> Tensor:
        """The model's output frames for each row's real positions."""
        return positions

    def count_frames(self, samples: Sequence[int]) -> list[int]:
        return self.frames(self.positions(torch.tensor(samples, dtype=torch.int64, device="cpu"))).tolist()

    def collate(self, rows: Sequence[NDArray[Any]], samples: int) -> dict[str, Tensor]:
        """The model's inputs, with each of `rows` padded to the positions of so many samples."""
        values = np.empty((len(rows), self.positions(samples), *rows[0].shape[1:]), np.float32)
        mask = np.zeros(values.shape[:2], bool)
        for padded, real, row in zip(values, mask, rows, strict=True):
            padded[: len(row)], padded[len(row) :], real[: len(row)] = row, 0, True
        return {self.input_name: torch.from_numpy(values), "attention_mask": torch.from_numpy(mask)}
