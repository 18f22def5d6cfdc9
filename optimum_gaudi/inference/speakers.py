"""Saying who speaks: from a diariser's turns, or from the channels of a call."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from string import ascii_uppercase
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rapidfuzz import fuzz

from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import ArrayClip, Clip, name_of
from ..data.rttm import Turn
from .transcript import Segment, Transcript, Word, as_written, ends_a_sentence, join_segments
from .viterbi import cheapest_path

# A turn's edges are taken to be off by about so many seconds.
_EDGE_SECONDS = 0.06
# In nats: the most that one word counts against a speaker, and what a change costs inside running speech.
_WORST, _CHANGE = 8.0, 1.5
_PAUSE_SECONDS, _SEGMENT_PAUSE_SECONDS = 0.3, 1.0
_SAME_TEXT = 90
_USE_RTTM = "Its channels cannot tell who speaks, so give --speakers a diariser's RTTM file."


def with_turns(transcript: Transcript, turns: Sequence[Turn]) -> Transcript:
    """Every word gets a speaker. Without words, every segment does."""
    if not transcript.words:
        segments = transcript.segments or ()
        speakers = assign([Word(each.text, each.start, each.end, 1.0) for each in segments], turns)
        return replace(
            transcript, segments=tuple(x._replace(speaker=who) for x, who in zip(segments, speakers, strict=True))
        )
    return with_speakers(transcript, assign(transcript.words, turns))


def with_speakers(transcript: Transcript, speakers: Sequence[str]) -> Transcript:
    """Gives each word its speaker, and divides the segments where that changes."""
    words = tuple(word._replace(speaker=who) for word, who in zip(transcript.words, speakers, strict=True))
    labelled = replace(transcript, words=words)
    return replace(labelled, segments=tuple(segment for segment, _ in _utterances(labelled)))


def assign(words: Sequence[Word], turns: Sequence[Turn]) -> list[str]:
    """The likeliest speakers of all words together, when a change is cheap only at a pause or a sentence's end.

    So a turn's edge that is slightly off moves there. A word without a time follows the one before it.
    """
    names, timed = sorted({turn.speaker for turn in turns}), [word for word in words if word.start is not None]
    if not timed:
        return names[:1] * len(words)
    spans = np.array([word[1:3] for word in timed], float)
    costs = np.stack([_cost(spans, [turn for turn in turns if turn.speaker == name]) for name in names], 1)
    costs = np.minimum(costs - costs.min(1, keepdims=True), _WORST)
    path = cheapest_path(costs, [_cost_of_change(*pair) for pair in pairwise(timed)])
    seen = np.cumsum([word.start is not None for word in words]).clip(1) - 1
    return [names[path[index]] for index in seen]


def _cost_of_change(before: Word, word: Word) -> float:
    """Words that overlap are two speakers', so that is as good a place as a pause."""
    calm = max(min(abs(word.start - before.end) / _PAUSE_SECONDS, 1), 0.8 * ends_a_sentence(before.word))
    return _CHANGE * (1 - 0.95 * calm)


def _cost(spans: NDArray[Any], turns: Sequence[Turn]) -> NDArray[Any]:
    """For each span, the mean over five of its moments of how unlikely it is that this speaker has the floor."""
    starts, ends = np.array([turn.start for turn in turns]), np.maximum.accumulate([turn.end for turn in turns])
    is_new = np.append(True, starts[1:] > ends[:-1])
    starts, ends = np.append(starts[is_new], np.inf), np.append(-np.inf, ends[np.append(is_new[1:], True)])
    moments = spans[:, :1] + np.diff(spans) * np.linspace(0.1, 0.9, 5)
    begun = np.searchsorted(starts, moments, "right")
    since = np.where(begun > 0, starts[begun - 1] - moments, -np.inf)
    outside = np.minimum(np.maximum(moments - ends[begun], since), starts[begun] - moments)
    return np.logaddexp(0, outside / _EDGE_SECONDS).mean(1)


def _utterances(transcript: Transcript) -> Iterator[tuple[Segment, list[Word]]]:
    """Its segments with their words, divided also at each change of speaker, sentence's end and long pause."""
    segments = transcript.segments or (Segment(transcript.text, 0.0, transcript.duration),)
    ends = list(accumulate(len("".join(segment.text.split())) for segment in segments))
    run, written, letters, owner, latest = list[Word](), "", 0, 0, 0.0
    for word, spaced, following in zip(
        transcript.words, as_written(transcript), [*transcript.words[1:], None], strict=True
    ):
        run, written, letters = [*run, word], written + spaced.word, letters + len("".join(word.word.split()))
        latest = latest if word.end is None else word.end
        is_apart = following and following.start is not None and following.start - latest >= _SEGMENT_PAUSE_SECONDS
        is_whole = letters >= ends[owner] or ends_a_sentence(word.word) or is_apart
        if following is None or following.speaker != word.speaker or is_whole:
            start = next((each.start for each in run if each.start is not None), latest)
            yield segments[owner]._replace(text=written.strip(), start=start, end=latest, speaker=word.speaker), run
            run, written = [], ""
        while owner < len(ends) - 1 and letters >= ends[owner]:
            owner += 1


def channels_of(clip: Any) -> list[Clip]:
    if isinstance(clip, ArrayClip):
        count = clip.frames.shape[1]
    else:
        with clip.open() as decoder:
            count = decoder.channels
    if count == 1 or clip.channel is not None:
        cause = "has one channel" if count == 1 else f"is limited to channel {clip.channel}"
        raise AudioError(f"{name_of(clip)} {cause}. {_USE_RTTM}")
    return [replace(clip, channel=channel) for channel in range(count)]


def merged(clip: Any, channels: Sequence[Transcript]) -> Transcript:
    """One transcript, with each utterance whole and in the order of their starts. Speakers are A, B and so on."""
    for one, other in pairwise(channels):
        if len(one.text) > 20 and fuzz.ratio(one.text[:2000], other.text[:2000]) >= _SAME_TEXT:
            raise AudioError(f"The channels of {name_of(clip)} hold the same speech. {_USE_RTTM}")
    pieces: list[tuple[Segment, list[Word]]] = []
    for number, each in enumerate(channels):
        name = ascii_uppercase[number] if len(channels) <= len(ascii_uppercase) else str(number)
        if each.words:
            pieces += _utterances(replace(each, words=tuple(word._replace(speaker=name) for word in each.words)))
        else:
            pieces += [(segment._replace(speaker=name), []) for segment in each.segments or ()]
    pieces.sort(key=lambda piece: piece[0].start)
    languages = Counter(segment.language for segment, _ in pieces for _ in segment.text)
    return Transcript(
        join_segments(segment.text for segment, _ in pieces),
        max(each.duration for each in channels),
        tuple(word for _, words in pieces for word in words),
        tuple(segment for segment, _ in pieces),
        max(languages, key=languages.__getitem__, default=None),
        min(each.skipped for each in channels),
        tuple(dict.fromkeys(warning for each in channels for warning in each.warnings)),
    )
