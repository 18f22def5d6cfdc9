"""A KenLM binary, through either library that reads one."""

import mmap
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import UsageError, first_line, import_extra

MAGIC = b"mmap lm http://kheafield.com/code"
_ORDER_AT = 88  # The header has it in this byte.


def open_binary(path: Path) -> Any:
    """It has `ArpaModel`'s interface."""
    kind = _Kenlm if find_spec("kenlm") else _Flashlight
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        first = content.rfind(b"<unk>\0")  # The file ends with its words, and that is the first.
        words = [] if first < 0 else content[first:].decode(errors="replace").split("\0")[:-1]
    try:
        model = kind(str(path), words)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"KenLM cannot read {path} ({first_line(error)[-200:]}). Give --lm its ARPA file.") from error
    if not words:
        raise UsageError(f"{path} does not list its words. Build it without -v, or give --lm its ARPA file.")
    return model


class _Kenlm:
    def __init__(self, path: str, words: list[str]) -> None:
        library = import_extra("kenlm", "kenlm", "A KenLM binary")
        self._model, self._state, self.words = library.Model(path), library.State, words
        self.start, self._nothing = library.State(), library.State()
        self._model.BeginSentenceWrite(self.start)
        self._model.NullContextWrite(self._nothing)

    def score(self, context: Any, word: int | None) -> tuple[float, Any]:
        if word is None:
            return 0.0, self._nothing
        return self._model.BaseScore(context or self._nothing, self.words[word], after := self._state()), after

    def finish(self, context: Any) -> float:
        return self._model.BaseScore(context, "</s>", self._state())


class _Flashlight:
    """Its states form a tree that only grows, so a context is its last words, and is scored anew from a fresh root."""

    def __init__(self, path: str, words: list[str]) -> None:
        dictionary, library = (
            import_extra(f"flashlight.lib.text.{name}", "kenlm", "A KenLM binary")
            for name in ("dictionary", "decoder.kenlm")
        )
        self._model, self.words = library.KenLM(path, dictionary.Dictionary(words)), words
        with open(path, "rb") as file:
            self._history = file.read(_ORDER_AT + 1)[_ORDER_AT] - 1
        self.start = (words.index("<s>"),) if words else ()

    def score(self, context: tuple[int, ...], word: int | None) -> tuple[float, tuple[int, ...]]:
        if word is None:
            return 0.0, ()
        words = (*context, word)
        return self._model.score(self._after(context), word)[1], words[len(words) > self._history :]

    def finish(self, context: tuple[int, ...]) -> float:
        return self._model.finish(self._after(context))[1]

    def _after(self, context: tuple[int, ...]) -> Any:
        state = self._model.start(True)
        for word in context:
            state = self._model.score(state, word)[0]
        return state
