"""Contrastive pretraining of wav2vec2, from a checkpoint or from scratch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from types import MappingProxyType
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import Wav2Vec2FeatureExtractor

from ..adapter import adapt_model
from ..checkpoints import check_new_weights
from ..compat import unpartitioned
from ..data.batching.loading import SpeechDataset
from ..data.corpora.corpus import ReadOptions
from ..data.corpora.screening import MAX_TRAINING_SECONDS
from ..data.utterance import Utterance
from ..errors import UsageError, check_at_least
from ..log import logger
from ..ops.precision import full_precision
from ..training.arguments import GaudiTrainingArguments
from ..training.setup.fields import option
from .arguments import CorpusArguments
from .clips import Clips
from .limits import too_short
from .recipe import Labels, Recipe
from .selection import select_clips

# That of the wav2vec 2.0 paper.
_OPTIMIZER = {
    "learning_rate": 5e-4,
    "warmup_ratio": 0.08,
    "adam_beta2": 0.98,
    "adam_epsilon": 1e-6,
    "weight_decay": 0.01,
}
# With fewer codes than this in use per group, most negatives equal their target and the task is void.
_COLLAPSED_CODES = 2.0
_CONFIG_FLAGS = ("mask_time_prob", "mask_time_length", "num_negatives", "diversity_loss_weight")


@dataclass
class ModelArguments:
    model_name_or_path: str | None = option(None, "Go on from this checkpoint.")
    config_name: str | None = option(
        None, "Start from scratch with this config: a file, a folder or a name on the Hub."
    )
    cache_dir: str | None = option(None, "Where to keep downloads.")
    mask_time_prob: float = option(0.65, "About this share of frames is masked, less where spans overlap.")
    mask_time_length: int = option(10, "Frames per masked span.")
    num_negatives: int | None = option(None, "Distractors per masked frame. Default: the config's.")
    diversity_loss_weight: float | None = option(None, "The reward for using many codes. Default: the config's.")
    max_gumbel_temperature: float = option(2.0, "The quantiser's temperature at the start.")
    min_gumbel_temperature: float = option(0.5, "The lowest that it gets.")
    gumbel_temperature_decay: float = option(0.999995, "Its factor per step.")

    def __post_init__(self) -> None:
        if (self.model_name_or_path is None) == (self.config_name is None):
            raise UsageError(
                "Give either --model_name_or_path to go on from a checkpoint, or --config_name to start anew."
            )
        for name in ("mask_time_prob", "gumbel_temperature_decay"):
            if not 0 < getattr(self, name) <= 1:
                raise UsageError(f"--{name} is {getattr(self, name)}. Give a value above 0, up to 1.")
        check_at_least(1, self, "mask_time_length", "num_negatives")
        if self.min_gumbel_temperature <= 0:
            raise UsageError(f"--min_gumbel_temperature is {self.min_gumbel_temperature}. Give a positive value.")

    def temperature_at(self, step: int) -> float:
        return max(self.max_gumbel_temperature * self.gumbel_temperature_decay**step, self.min_gumbel_temperature)


@dataclass
class DataArguments(CorpusArguments):
    max_duration_in_seconds: float = option(15.0, "Longer recordings are cut into equal pieces of at most this length.")
    min_duration_in_seconds: float | None = option(None, "Leave shorter clips out of training. Default: 1.")
    validation_split_percentage: float = option(1.0, "Hold out this share, if no split is held out.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0.1 <= self.max_duration_in_seconds <= MAX_TRAINING_SECONDS:
            raise UsageError(f"--max_duration_in_seconds is out of range. Choose from 0.1 to {MAX_TRAINING_SECONDS:g}.")

    def read_options(self, **more: Any) -> ReadOptions:
        return super().read_options(needs=None, **more)


class PretrainingRecipe(Recipe):
    """The optimised loss is per real frame, which the host can count. The other figures are per masked frame."""

    arguments = (ModelArguments, DataArguments, GaudiTrainingArguments)
    defaults = MappingProxyType({"logging_steps": 25, "metric_for_best_model": "contrastive_loss", **_OPTIMIZER})
    metric_names = ("accuracy", "contrastive_loss", "perplexity")
    label_names, scores_each_clip = (), False
    extra_inputs = MappingProxyType({"output_statistics": True})

    def select(self) -> Clips:
        data, args, share = self.data_args, self.args, self.data_args.validation_split_percentage / 100
        is_evaluated, has_old_rule = args.do_eval or not args.do_train, self.rules < 3
        given = replace(data, validation_split_percentage=0) if has_old_rule or not is_evaluated else data
        choices: Any = {"held_out": ("validation", "test"), "may_lack_held_out": share > 0, "only_if_none": True}
        self.limit(clips := select_clips(self.corpora, given, self.options, args, self.rules, **choices))
        if has_old_rule and share and not clips.evaluation and len(clips.train) > 1 and is_evaluated:
            count = max(round(share * len(clips.train)), 1)
            clips.train, clips.evaluation = clips.train[:-count], clips.train[-count:]
            clips.evaluation_split = clips.validation_split = f"of the last {count} clips"
            logger.info("The corpus has no held-out split, so its last %d clips are held out.", count)
        return clips

    def limit(self, clips: Clips) -> None:
        if (shortest := self.data_args.min_duration_in_seconds) is None:
            remedy = "Set --min_duration_in_seconds: lower to train on them, or the same to do without."
            clips.leave_out_unasked(too_short(clips.train, 1.0), remedy)
        else:
            clips.leave_out(too_short(clips.train, shortest))

    def longest_seconds(self) -> float:
        return self.data_args.max_duration_in_seconds

    def build(self, clips: Clips) -> None:
        config = self.checkpoint.config("pretraining")
        port, flags = self.checkpoint.port(config), vars(self.model_args)
        config.update({name: flags[name] for name in _CONFIG_FLAGS if flags[name] is not None})
        config.apply_spec_augment = True
        if self.model_args.config_name is not None:
            with unpartitioned():
                self.model = adapt_model(port.tasks["pretraining"](config))
            self.processor = Wav2Vec2FeatureExtractor(return_attention_mask=config.feat_extract_norm == "layer")
        else:
            self.model, missing = self.checkpoint.model("pretraining", config)
            check_new_weights(self.checkpoint, self.model, missing)
            self.processor = self.checkpoint.feature_extractor()
        self.frontend, self._warn_once = port.frontend(config, self.processor), cache(logger.warning)
        self._sums = {phase: torch.zeros(4, device=self.args.device) for phase in ("training", "evaluation")}

    def dataset(self, clips: list[Utterance], labels: Labels) -> SpeechDataset:
        longest = self.data_args.max_duration_in_seconds
        return SpeechDataset([piece for clip in clips for piece in _pieces(clip, longest)], self.frontend)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.model.set_gumbel_temperature(self.model_args.temperature_at(state.global_step))

    def share_of(self, head: Any, batch: Mapping[str, Any]) -> tuple[int, int]:
        return 1, int(head.frames_in(batch).sum())

    def observe(self, outputs: Any) -> None:
        frames, phase = outputs.masked_frames, "training" if self.model.training else "evaluation"
        with full_precision(frames.device):
            figures = [frames, outputs.correct_frames, outputs.contrastive_loss, outputs.codevector_perplexity * frames]
            sums = torch.stack(figures).detach()
            self._sums[phase] = self._sums[phase] + torch.where(sums.sum() < torch.inf, sums, 0.0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Every evaluation draws the same masks, and leaves training's random numbers alone."""
        with self.device.backend.restoring_random_state():
            torch.manual_seed(self.args.seed)
            yield

    def figures(self) -> dict[str, float]:
        return self._take_figures("training") | {"temperature": self.model.quantizer.temperature}

    def score(self, dataset: SpeechDataset, results: list[None]) -> dict[str, float]:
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


RECIPE = PretrainingRecipe


def _pieces(clip: Utterance, longest: float) -> list[Utterance]:
    if (count := int(-(-clip.duration // longest))) <= 1:
        return [clip]
    return [clip.segment(index * clip.duration / count, clip.duration / count) for index in range(count)]
