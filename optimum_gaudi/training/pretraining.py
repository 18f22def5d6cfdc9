"""Contrastive pretraining: the temperature's schedule, and the figures that show whether it learns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import TrainerCallback

from ..data.batching.loading import SpeechDataset
from ..ops.precision import full_precision
from .batches.planned import BucketedTrainer

# With fewer codes than this in use per group, most negatives equal their target and the task is void.
_COLLAPSED_CODES = 2.0


class _TemperatureCallback(TrainerCallback):
    def __init__(self, schedule: Callable[[int], float]) -> None:
        self.schedule = schedule

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["model"].set_gumbel_temperature(self.schedule(state.global_step))


class PretrainingTrainer(BucketedTrainer):
    """The optimised loss is per real frame, which the host can count. The other figures are per masked frame."""

    metric_names = ("accuracy", "contrastive_loss", "perplexity")

    def __init__(self, *, temperature: Callable[[int], float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.label_names = []
        self.add_callback(_TemperatureCallback(temperature))
        self._sums = {phase: torch.zeros(4, device=self.args.device) for phase in ("training", "evaluation")}

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any
    ) -> Any:
        loss, outputs = super().compute_loss(model, inputs | {"output_statistics": True}, True, **kwargs)
        frames, phase = outputs.masked_frames, "training" if self.model.training else "evaluation"
        with full_precision(frames.device):
            figures = [frames, outputs.correct_frames, outputs.contrastive_loss, outputs.codevector_perplexity * frames]
            sums = torch.stack(figures).detach()
            self._sums[phase] = self._sums[phase] + torch.where(sums.sum() < torch.inf, sums, 0.0)
        return (loss, {}) if return_outputs else loss

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Every evaluation draws the same masks, and leaves training's random numbers alone."""
        with self._backend.restoring_random_state():
            torch.manual_seed(self.args.seed)
            return super().evaluation_loop(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._take_figures("training"), temperature=self.model.quantizer.temperature)
        super().log(logs, start_time)

    def _has_custom_loss(self) -> bool:
        return False

    def _share_of(self, head: Any, batch: Mapping[str, Any]) -> tuple[int, int]:
        return 1, sum(head.count_frames(batch["attention_mask"].sum(-1).tolist()))

    def _read(self, outputs: Any, batch: Mapping[str, Tensor]) -> list[None]:
        return [None] * len(batch["clips"])

    def _score(self, dataset: SpeechDataset, results: list[None]) -> dict[str, float]:
        return self._take_figures("evaluation")

    def _take_figures(self, phase: str) -> dict[str, float]:
        frames, *sums = map(sum, zip(*gather_object([self._sums[phase].tolist()]), strict=True))
        self._sums[phase] = torch.zeros_like(self._sums[phase])
        figures = {name: total / max(frames, 1) for name, total in zip(self.metric_names, sums, strict=True)}
        config = self.model.config
        if frames and figures["perplexity"] < _COLLAPSED_CODES * config.num_codevector_groups:
            self._warn_once(
                f"The codebook has collapsed in {phase}: fewer than {_COLLAPSED_CODES:g} of each group's "
                f"{config.num_codevectors_per_group} codes are in use, so a low loss means nothing. Start again with a "
                "lower --learning_rate, more --warmup_steps or a higher --diversity_loss_weight."
            )
        return figures
