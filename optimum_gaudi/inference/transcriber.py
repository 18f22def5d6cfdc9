"""Speech to text with a CTC checkpoint."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..adapter import ensure_adapted
from ..backends import select_backend
from ..backends.memory import explained_if_out_of_memory
from ..checkpoints import Checkpoint
from ..data.audio import ArrayClip, Clip
from ..data.batching import FILLER, BucketLoader, BucketSampler, SpeechDataset
from ..data.buckets import BucketPlan, Shape, plan_buckets, plan_tight_batches, round_up_to_ladder
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger
from ..models.port import static_head
from ..runner import Execution, StaticRunner
from ..warm_up import warm_up

MAX_CLIP_SECONDS = 300.0
_STATIC_ROWS = 8
_STATIC_BUCKETS = 8
_DYNAMIC_ROWS = 64


@dataclass(frozen=True)
class Transcription:
    texts: list[str]
    plan: BucketPlan
    seconds: float
    """Decoding audio, running the model and decoding text; warm-up is not included."""


class Transcriber:
    """Transcribes files and arrays in batches. Each clip's text is what it would get alone."""

    def __init__(
        self, model: Any, feature_extractor: Any, tokenizer: Any, *, batch_size: int | None = None, graphs: bool = True
    ) -> None:
        """Use `model` on the device and in the dtype that it has. It is adapted in place."""
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"The batch size must be at least 1, not {batch_size}.")
        ensure_adapted(model)
        if static_head(model) is None:
            raise UsageError(f"{type(model).__name__} cannot transcribe. Pass a Wav2Vec2ForCTC.")
        self.model, self.feature_extractor, self.tokenizer = model, feature_extractor, tokenizer
        self.batch_size = batch_size
        execution = replace(Execution.best_for(select_backend(model.device.type)), training_graphs=False)
        self._runner = StaticRunner(static_head(model), execution if graphs else Execution())
        self._warm_shapes: set[Shape] = set()
        logger.info(self._runner.describe(with_loss=False))

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        batch_size: int | None = None,
        graphs: bool = True,
        cache_dir: str | None = None,
        token: str | None = None,
        revision: str | None = None,
    ) -> "Transcriber":
        """Load a checkpoint folder or Hub name.

        `device` is "auto", "hpu", "cuda" or "cpu". `dtype` is "float32", "bfloat16" or "auto", which is
        bf16 where the hardware has it natively. By default the batch size suits the device. With
        `graphs=False` a card neither captures graphs nor compiles.
        """
        kind = str(device).partition(":")[0]
        backend = select_backend(kind)
        precision = str(dtype).removeprefix("torch.")
        if precision == "auto":
            precision = "bfloat16" if backend.has_native_bf16() else "float32"
        elif precision not in ("float32", "bfloat16"):
            raise UsageError(f"Unsupported dtype {precision!r}. Choose auto, float32 or bfloat16.")

        checkpoint = Checkpoint(os.fspath(name), cache_dir, token, revision)
        config = checkpoint.config()
        tokenizer, feature_extractor = checkpoint.tokenizer(), checkpoint.feature_extractor()
        model, missing = checkpoint.ctc_model(config)
        if missing:
            raise UsageError(f"{name} lacks the weights {some_of(missing)}. Fine-tune it with optimum-gaudi finetune.")
        model = model.to(backend.device if kind == "auto" else device, getattr(torch, precision))
        return cls(model, feature_extractor, tokenizer, batch_size=batch_size, graphs=graphs)

    def __call__(self, audio: Any, *, sampling_rate: int | None = None) -> Any:
        """The text of one clip, or a list of texts for a list of clips.

        A clip is a path, an array or tensor at `sampling_rate` (by default the model's), or a mapping
        with "array" and "sampling_rate". Any rate and channel count is converted.
        """
        single = not isinstance(audio, list | tuple) or (len(audio) > 0 and isinstance(audio[0], float | int))
        items = [audio] if single else audio
        texts = self._transcribe([self._as_clip(item, index, sampling_rate) for index, item in enumerate(items)]).texts
        return texts[0] if single else texts

    def _transcribe(self, clips: Sequence[Clip], progress: bool = False) -> Transcription:
        """What the commands use too: the texts with the plan and timing behind them."""
        check_durations(clips)
        dataset = SpeechDataset(clips, self.feature_extractor.sampling_rate, self.feature_extractor.do_normalize)
        plan = self._plan(dataset)
        self.model.eval()
        self._warm_up(dataset, plan)

        texts = [""] * len(clips)
        started = time.perf_counter()
        with tqdm(total=len(clips), unit="clip", leave=False, disable=None if progress else True) as bar:
            for batch in BucketLoader(dataset, BucketSampler(plan)):
                ids = self._predict(batch)
                frames = self._runner.model.count_frames(batch["attention_mask"].sum(-1).tolist())
                for clip_index, row, count in zip(batch["clips"].tolist(), ids, frames, strict=True):
                    if clip_index != FILLER:
                        texts[clip_index] = self.tokenizer.decode(row[:count].tolist())
                        bar.update()
        return Transcription(texts, plan, time.perf_counter() - started)

    def _plan(self, dataset: SpeechDataset) -> BucketPlan:
        lengths, backend = dataset.lengths, self._runner.backend
        if not backend.needs_static_shapes:
            if self.batch_size is not None:
                return plan_tight_batches(lengths, self.batch_size, float("inf"))
            return plan_tight_batches(lengths, _DYNAMIC_ROWS, backend.batch_seconds * dataset.sampling_rate)
        # Rows and widths come from fixed ladders, so that later calls meet the same shapes again.
        rows = min(self.batch_size or _STATIC_ROWS, 1 << max(len(lengths) - 1, 0).bit_length())
        widths = [round_up_to_ladder(length, dataset.sampling_rate) for length in lengths]
        return plan_buckets(lengths, rows, _STATIC_BUCKETS, widths=widths)

    def _warm_up(self, dataset: SpeechDataset, plan: BucketPlan) -> None:
        if self._runner.backend.needs_static_shapes:
            shapes = set(plan.shapes) - self._warm_shapes
            warm_up(self._runner, shapes, dataset.filler_batch, self._predict, training=False)
            self._warm_shapes.update(plan.shapes)

    @torch.no_grad()
    def _predict(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The likeliest token of each frame `[B, T]`, on the host."""
        with explained_if_out_of_memory("Lower --batch_size, or cut the longest clips."):
            inputs = {name: batch[name].to(self.model.device) for name in ("input_values", "attention_mask")}
            return self._runner(**inputs).logits.argmax(-1).cpu()

    def _as_clip(self, item: Any, index: int, sampling_rate: int | None) -> Clip:
        if isinstance(item, str | os.PathLike):
            return Utterance(os.fspath(item), Path(item).expanduser())
        if isinstance(item, Mapping):
            if "array" not in item:
                raise UsageError(f"Clip {index} has the keys {some_of(item)}. Give 'array' and 'sampling_rate'.")
            item, sampling_rate = item["array"], item.get("sampling_rate", sampling_rate)
        rate = self.feature_extractor.sampling_rate if sampling_rate is None else sampling_rate
        return ArrayClip.from_array(f"Clip {index}", item, rate)


def check_durations(clips: Sequence[Clip]) -> None:
    """Read every header, so that a missing, undecodable or overlong file is refused before any work."""
    for clip in clips:
        if clip.duration > MAX_CLIP_SECONDS:
            raise UsageError(
                f"{clip.id} is {clip.duration:.0f} s long, and a clip is transcribed in one pass of at most "
                f"{MAX_CLIP_SECONDS:.0f} s. Cut it into shorter pieces."
            )
