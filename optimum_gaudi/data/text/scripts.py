"""A transcript in a file of its own: plain text, a script with speakers, or subtitles."""

import html

import regex

_TIMES = regex.compile(r"\s*[\d:]+[.,]\d+\s*-->\s*[\d:]+[.,]\d+")
_VOICE, _MARKUP = regex.compile(r"<v(?:\.\S+)?\s+([^<>]+)>"), regex.compile(r"</?[a-z\d][^<>]*>|\{\\[^{}]*\}", regex.I)
_SPEAKER = regex.compile(r"\s*(\p{Lu}[\w.'-]{0,30}(?: [\p{Lu}\d][\w.'-]{0,30}){0,2}):(?:\s|$)")


def read_script(lines: list[str]) -> list[tuple[str, str]]:
    """What is said, each part with its speaker or "". Speakers count if the first line and another begin with one."""
    lines = list(filter(str.strip, _of_cues(lines) if any(map(_TIMES.match, lines)) else lines))
    labels = list(map(_SPEAKER.match, lines))
    if sum(map(bool, labels)) < 2 or not labels[0]:
        return [("", " ".join(" ".join(lines).split()))]
    parts: list[tuple[str, list[str]]] = []
    for line, label in zip(lines, labels, strict=True):
        parts += [(label[1], [])] if label else []
        parts[-1][1].extend(line[label.end() if label else 0 :].split())
    return [(speaker, " ".join(words)) for speaker, words in parts if words]


def _of_cues(lines: list[str]) -> list[str]:
    """A cue's text follows its times, up to an empty line or the next cue's number."""
    texts, is_text = [], False
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        is_text = bool(line.strip()) and is_text and not (_TIMES.match(following) and line.strip().isdecimal())
        if _TIMES.match(line):
            is_text = True
        elif is_text:
            texts.append(html.unescape(_MARKUP.sub("", _VOICE.sub(r"\1: ", line))))
    return texts
