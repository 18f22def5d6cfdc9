"""Many clips, of which some may be bad."""

from collections.abc import Iterator, Sequence

from tqdm.auto import tqdm

from ...data.audio.decoders import AudioError
from ...data.corpora.screening import Finding, refuse_if_mostly_unreadable, unreadable, without
from ...data.utterance import Utterance
from ...log import logger
from ..engine import Engine
from ..transcript import Transcript


class Job:
    """Reads every header at once. A bad clip is reported and kept in `failures`, and the rest go on."""

    def __init__(self, clips: Sequence[Utterance], needs_text: bool = False, partly_done: bool = False) -> None:
        self.failures: list[Finding] = []
        found = unreadable(clips)
        if not partly_done:
            refuse_if_mostly_unreadable(clips, found, share=1)
        if needs_text:
            untold = (clip for clip in without(clips, found) if clip.text is None)
            found += [Finding(clip, "without a text", f"{clip.audio} has no transcript. Add one.") for clip in untold]
        for finding in found:
            self._fail(finding)
        self.clips = without(clips, found)

    def results(self, engine: Engine) -> Iterator[tuple[Utterance, Transcript]]:
        with tqdm(total=len(self.clips), unit="clip", leave=False, disable=None) as bar:
            for clip, result in zip(self.clips, engine.transcribe(self.clips), strict=True):
                bar.update()
                if isinstance(result, AudioError):
                    self._fail(Finding(clip, "unreadable", str(result)))
                    continue
                yield clip, result
        self.clips = without(self.clips, self.failures)

    def _fail(self, finding: Finding) -> None:
        logger.error("%s", finding.detail)
        self.failures.append(finding)
