"""Whether a table's times and channels pick parts of its files, or only say where clips were once cut from."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from ....log import logger
from ...audio.decoders import AudioError
from ...utterance import Utterance

_PROBES, _SLACK_SECONDS = 5, 0.5
_CHANNELS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1} | {str(number): number for number in range(64)}


def settle_starts(clips: Sequence[Utterance], name: str) -> None:
    """For the columns start and end. Clips that are files of their own already are heard whole."""
    if len({clip.audio for clip in clips}) < len(clips):
        return
    for clip in islice((clip for clip in clips if (clip.offset or 0) > _SLACK_SECONDS), _PROBES):
        with suppress(AudioError), clip.open() as decoder:
            if (clip.offset or 0) + (clip.stated_duration or 0) > decoder.seconds + _SLACK_SECONDS:
                is_cut = abs((clip.stated_duration or 0) - decoder.seconds) < _SLACK_SECONDS
                report = logger.info if is_cut else logger.warning
                report("The start times in %s lie beyond its files, so each file is heard whole.", name)
                for each in clips:
                    each.offset = each.stated_duration = None
                return


def settle_channels(clips: Sequence[Utterance], cells: Sequence[str]) -> None:
    """For a column called channel, which may as well name a broadcaster."""
    if not all(cell.lower() in _CHANNELS for cell in set(cells) - {""}):
        return
    numbers = [_CHANNELS.get(cell.lower()) for cell in cells]
    used, first = set(numbers) - {None}, 0
    for clip in islice((clip for clip, number in zip(clips, numbers, strict=True) if number), _PROBES):
        with suppress(AudioError), clip.open() as decoder:
            if decoder.channels == 1:
                return
            first = int(decoder.channels in used and 0 not in used)  # Then they are counted from 1.
            break
    for clip, number in zip(clips, numbers, strict=True):
        clip.channel = None if number is None else number - first
