"""Many clips, of which some may be bad."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tqdm.auto import tqdm

from ...data.audio.decoders import AudioError
from ...data.corpora.screening import Finding, refuse_if_mostly_unreadable, unreadable, without
from ...data.utterance import Utterance
from ...errors import some_of
from ...log import logger
from ..transcript import Transcript

_NAMES = {"text": "transcript", "label": "label"}


class Job:
    """Reads every header at once. A bad clip is reported and kept in `failures`, and the rest go on."""

    def __init__(self, clips: Sequence[Utterance], needs: str | None = None, partly_done: bool = False) -> None:
        """`needs` is "text" or "label", if each clip must have one."""
        self.failures: list[Finding] = []
        self.skipped = 0.0
        """Seconds that the latest `results` took for no speech."""
        found = unreadable(clips)
        if not partly_done:
            refuse_if_mostly_unreadable(clips, found, share=1)
        if needs:
            found += [
                Finding(clip, f"without a {needs}", f"{clip.audio} has no {_NAMES[needs]}. Add one.")
                for clip in without(clips, found)
                if getattr(clip, needs) is None
            ]
        for finding in found:
            self._fail(finding)
        self.clips = without(clips, found)

    def results(self, run: Iterable[Any]) -> Iterator[tuple[Utterance, Any]]:
        """`run` gives a result or an AudioError for each of `clips`."""
        self.skipped, seconds, silent = 0.0, 0.0, []
        with tqdm(total=len(self.clips), unit="clip", leave=False, disable=None) as bar:
            for clip, result in zip(self.clips, run, strict=True):
                bar.update()
                if isinstance(result, AudioError):
                    self._fail(Finding(clip, "unreadable", str(result)))
                    continue
                if isinstance(result, Transcript):
                    self.skipped, seconds = self.skipped + result.skipped, seconds + result.duration
                    silent += [clip.id] if result.skipped and not result.text else []
                yield clip, result
        if self.skipped:
            logger.info("%.1f s of %.1f s held no speech, and were skipped.", self.skipped, seconds)
        if silent:
            logger.warning(
                "No speech was found in %s. If there is some, add --no_vad --temperature 0.", some_of(silent)
            )
        self.clips = without(self.clips, self.failures)

    def _fail(self, finding: Finding) -> None:
        logger.error("%s", finding.detail)
        self.failures.append(finding)
