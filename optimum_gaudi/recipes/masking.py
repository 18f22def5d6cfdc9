"""SpecAugment that suits the length of a corpus's clips."""

from statistics import median
from typing import Any

from ..data.audio.waveforms import sample_count
from ..log import logger
from ..models.frontend import Frontend
from .clips import Clips

_MOST_FORCED_SHARE = 0.2


def spare_short_clips(config: Any, clips: Clips, frontend: Frontend) -> None:
    """Configs force two masked spans on every clip, whatever --mask_time_prob says. They hide most of a single word."""
    forced = getattr(config, "mask_time_min_masks", 0) * getattr(config, "mask_time_length", 0)
    if not (forced and config.mask_time_prob and clips.train and clips.rules > 1):
        return
    (frames,) = frontend.count_frames([int(median(sample_count(clip, frontend.sampling_rate) for clip in clips.train))])
    if forced > _MOST_FORCED_SHARE * frames:
        config.mask_time_min_masks = 0
        logger.info("The clips are short, so SpecAugment masks only the share of them that --mask_time_prob gives.")
