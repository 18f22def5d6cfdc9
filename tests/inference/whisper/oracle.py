"""Audio in which each word is a level, and a decoder that reads those without a fault."""

import numpy as np
import torch

from optimum_gaudi.execution.decoding import Slot

from ...whisper import script

RATE, WORD_SECONDS = 16_000, 0.4


def spoken(*parts):
    """Letters, each a word with a short gap after it, and seconds of pause. Returns audio and each word's start."""
    pieces, starts = [], []
    for part in parts:
        for letter in part if isinstance(part, str) else ():
            starts.append(sum(map(len, pieces)) / RATE)
            pieces += [np.full(int(WORD_SECONDS * RATE), (ord(letter) - 96) / 100), np.zeros(RATE // 10)]
        pieces += [] if isinstance(part, str) else [np.zeros(int(part * RATE))]
    return np.concatenate(pieces).astype(np.float32), starts


def words_in(audio):
    """Each one's letter, start and end."""
    edges = np.flatnonzero(np.diff(audio != 0, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [(chr(96 + round(audio[first] * 100)), first / RATE, end / RATE) for first, end in edges]


def install(monkeypatch, tokenizer, words_per_segment=4, edit=lambda tokens, request: tokens):
    """Returns the list that gets each request with its audio."""
    seen = []

    def write(audio, request):
        seen.append((request, audio))
        words, tokens = words_in(audio), []
        for first in range(0, len(words), words_per_segment):
            some = words[first : first + words_per_segment]
            text = tokenizer.encode("".join(f" {letter}" for letter, *_ in some), add_special_tokens=False)
            tokens += [some[0][1], *text, some[-1][2]] if request.timestamps else text
        return edit(tokens, request)

    def align(slot, prompt, text, frames, confidences):
        """As in Whisper, a word's first token takes the pause before it."""
        ends = [0, *(round(end * 50) for *_, end in words_in(slot.audio))]
        affinity = -torch.ones(len(text) + 1, frames)
        for index in range(len(text) // 2):
            affinity[2 * index, ends[index]] = affinity[2 * index + 1, ends[index] + 1 : ends[index + 1]] = 1
        affinity[-1, ends[len(text) // 2] :] = 1
        return torch.full([len(text)], 0.75), affinity

    script(monkeypatch, write)
    monkeypatch.setattr(Slot, "align", align)
    return seen
