"""What a shard notes of its job, so that a merge needs neither the model nor the audio."""

import json
from collections.abc import Mapping
from typing import Any

from ...data.corpora.corpus import ReadOptions
from ...version import __version__
from ..driver import Job
from ..settings import Settings
from ..work import Work
from .store import FORMAT

Header = dict[str, Any]
_READING = ("audio_column", "text_column", "label_column", "channel", "encoding")


def header_of(work: Work, number: int, kept: Mapping[str, Any], before: Header) -> Header:
    """For the job of that `number`. `kept` are the options that a journal makes it go on with."""
    job, options = work.jobs[number], work.reading["options"]
    assert isinstance(options, ReadOptions)
    header = {"format": FORMAT, "version": __version__, "delivery": work.delivery, "models": len(work.jobs)}
    header |= {
        "model_name": job.model_name,
        "needs": job.needs,
        "settings": {},
        "defaults": [],
        "model": {"digest": ""},
    }
    if settings := job.settings:
        header |= {"settings": {**settings.values, **kept}, "defaults": settings.defaults}
        header["model"] = settings.model_now(before.get("model", {}))
    header["reading"] = {name: getattr(options, name) for name in _READING} | {"split": work.reading["split"]}
    return json.loads(json.dumps(header, default=int))


def identity_of(header: Header) -> dict[str, Any]:
    """All that the results depend on, beside each clip. A model may have another path on another machine."""
    return header["settings"] | header["reading"] | {"model": header["model"]["digest"]}


def difference(header: Header, other: Header) -> str | None:
    """Worded to follow "made with"."""
    ours, theirs = identity_of(header), identity_of(other)
    for name in (name for name in ours if name in theirs and ours[name] != theirs[name]):
        value = other["model_name"] if name == "model" else "the default" if theirs[name] is None else theirs[name]
        return f"another {name} ({value})"
    return None


def job_of(header: Header, **own: Any) -> Job:
    """It cannot run. `own` are further fields of its settings."""
    settings = Settings(
        None, header["settings"], header["defaults"], header["needs"] == "text", None, header["model"], **own
    )
    return Job(header["model_name"], lambda _: None, header["needs"], settings)  # type: ignore[arg-type, return-value]
