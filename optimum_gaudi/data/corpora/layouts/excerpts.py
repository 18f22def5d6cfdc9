"""Whether a table's times and channels pick parts of its files, or only say where clips were once cut from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ....errors import UsageError
from ....log import logger
from ...audio.decoders import AudioError, Decoder
from ...utterance import Utterance
from .common import NumberedChannels, ReadOptions

_PROBES, _SLACK_SECONDS = 9, 0.5
_LETTERS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_NUMBERS = {str(number): number for number in range(65)}


def settle_starts(clips: Sequence[Utterance], name: str, options: ReadOptions) -> None:
    """For the columns start and end. Files as long as their rows say have been cut already, and are used whole."""
    if len({clip.audio for clip in clips}) < len(clips):
        return
    late = [clip for clip in clips if (clip.offset or 0) > _SLACK_SECONDS]
    are_cut = [
        abs((clip.stated_duration or 0) - decoder.seconds) < _SLACK_SECONDS
        and (clip.offset or 0) + (clip.stated_duration or 0) > decoder.seconds + _SLACK_SECONDS
        for clip, decoder in _probed(late, options)
    ]
    if 2 * sum(are_cut) > len(are_cut):
        logger.info("The files of %s have been cut at its times already, so each is used whole.", name)
        for clip in clips:
            clip.offset = clip.stated_duration = None


def settle_channels(clips: Sequence[Utterance], cells: Sequence[str], name: str, options: ReadOptions) -> None:
    """For a column called channel, which may as well name a broadcaster. The corpus decides what numbers count from."""
    by_cell = defaultdict(list)
    for clip, cell in zip(clips, cells, strict=True):
        by_cell[cell.lower()].append(clip)
    by_cell.pop("", None)
    if not by_cell.keys() <= _LETTERS.keys() | _NUMBERS.keys():
        return
    counts = {cell: {decoder.channels for _, decoder in _probed(rows, options)} - {1} for cell, rows in by_cell.items()}
    if not any(counts.values()):  # Each file has one channel, and the column says where that came from.
        return
    for cell, rows in by_cell.items():
        for clip in rows:
            clip.channel = (_LETTERS | _NUMBERS)[cell]
    if numbers := by_cell.keys() & _NUMBERS.keys():
        reaches_the_count = any(_NUMBERS[cell] in counts[cell] for cell in numbers)
        firsts = {0} if "0" in numbers else {1} if reaches_the_count else {0, 1}
        options.note_channels(NumberedChannels(name, firsts, [clip for cell in numbers for clip in by_cell[cell]]))


def first_channel(columns: Sequence[NumberedChannels]) -> int:
    """What the `columns` of one corpus count from."""
    firsts = {0, 1}.intersection(*(column.firsts for column in columns))
    if len(firsts) == 1:
        return firsts.pop()
    remedy = "Write A and B, rename the column to channel_selector and count from 0, or choose one with --channel."
    if firsts:
        raise UsageError(f"The column channel of {columns[0].table} may count from 0 or from 1. {remedy}")
    zero, one = (next(column.table for column in columns if column.firsts == {first}) for first in (0, 1))
    raise UsageError(f"The column channel counts from 0 in {zero}, and from 1 in {one}. {remedy}")


def _probed(clips: Sequence[Utterance], options: ReadOptions) -> Iterator[tuple[Utterance, Decoder]]:
    """A few that are evenly spread, each with its open file."""
    for clip in clips[:: -(-len(clips) // _PROBES) or 1]:
        with suppress(AudioError), options.fetch(clip).open() as decoder:
            yield clip, decoder
