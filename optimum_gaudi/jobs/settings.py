"""What a job's results depend on, and whether an earlier run's were made alike."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint
from ..checkpoints.identity import digest_of_all, file_digest
from ..data.audio.decoders import AudioError
from ..data.rttm import Diarization
from ..data.utterance import Utterance
from ..errors import UsageError
from ..execution.precision_choice import FLOATING_POINT
from ..inference.loading import Model
from ..inference.options import ALIGN, CHANNELS, DecodingOptions
from .sources import Digests, version_of


@dataclass(frozen=True)
class Settings:
    checkpoint: Checkpoint | None
    """None in a merge, which has only what the shards noted of it, as `model`."""
    values: Mapping[str, Any]
    """Those that are really used, as JSON has them."""
    defaults: Sequence[str]
    """The names of those that the user did not choose."""
    reads_text: bool
    diarization: Diarization | None
    model: Mapping[str, Any] | None = None
    text_digests: Mapping[int, str | None] | None = None
    """In a merge, by each clip's `id()`."""
    digests: Digests = field(default_factory=Digests, compare=False)

    @classmethod
    def of(cls, model: Model, used: DecodingOptions, kind: str, reads_text: bool, own: Any) -> "Settings":
        name, names = model.checkpoint.name, [name for name, each in used.declared().items() if kind in each.kinds]
        values = {"model": str(Path(name).resolve()) if Path(name).exists() else name, **own}
        values |= {"precision": model.precision(kind).identity(), **{name: getattr(used, name) for name in names}}
        if used.lm is not None:
            values["lm"] = f"digest {file_digest(str(used.lm))}" if os.access(used.lm, os.R_OK) else None
        diarization = None if used.speakers is None or used.speakers == CHANNELS else Diarization(used.speakers)
        if used.speakers == CHANNELS and kind == ALIGN:
            raise UsageError("One transcript cannot be aligned channel by channel. Give --speakers an RTTM file.")
        values |= {"speakers": "from RTTM"} if diarization else {}
        defaults = [name for name in names if model.options.is_default(name) or not used.declared()[name].help]
        return cls(model.checkpoint, json.loads(json.dumps(values, default=float)), defaults, reads_text, diarization)

    def text_digest(self, clip: Utterance) -> str | None:
        """Of what a clip's result depends on beside its audio: its transcript, and its speakers' turns."""
        if self.text_digests is not None:
            return self.text_digests[id(clip)]
        parts = [ascii(clip.text), *map(ascii, clip.script)] if self.reads_text else []
        with suppress(AudioError):  # The clip will fail.
            parts += (
                [ascii(self.diarization.turns_of(clip.id, str(clip.audio), clip.offset))] if self.diarization else []
            )
        return digest_of_all(parts) if parts else None

    def model_now(self, before: Mapping[str, Any]) -> Mapping[str, Any]:
        """The digests of its files. Those that are as they were `before` are not read."""
        if self.checkpoint is None:
            return self.model or {}
        for path, (*version, digest) in before.get("files", {}).items():
            self.digests.remember(path, version, digest)
        paths = map(os.path.abspath, self.checkpoint.files(self.values.get("language")))
        files: dict[str, Any] = {path: [*(version_of(path) or ()), self.digests.of(path) or ""] for path in paths}
        return {"digest": digest_of_all([each[-1] for each in files.values()]), "files": files}

    def including(self, **more: Any) -> "Settings":
        return replace(self, values={**self.values, **more})

    def changed_defaults(self, before: Mapping[str, Any], defaults_before: Sequence[str]) -> dict[str, Any]:
        """The options that neither run chose, where the earlier one used another value. A job goes on with those."""
        unchosen = (
            name
            for name in self.defaults
            if name in defaults_before and name in before and name in DecodingOptions.declared()
        )
        return {name: before[name] for name in unchosen if before[name] != self.values[name]}

    def difference(self, before: Mapping[str, Any]) -> str | None:
        """An option that `before` lacks was added later, or was left to its default in a journal of format 1 or 2."""
        for name, value in self.values.items():
            if name != "model" and before.get(name) != value and (name in before or name not in self.defaults):
                return f"another {name} ({'the default' if before.get(name) is None else before[name]})"
        return None


def upgraded(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The values and the defaults, from the flags as formats 1 and 2 kept them, with null for each default."""
    values: dict[str, Any] = {"precision": FLOATING_POINT, "row_languages": False} | {
        k: v for k, v in settings.items() if v is not None
    }
    values["job"] = "classify" if "top_k" in values else "embed" if "pool" in values else "transcribe"
    if values.get("task") == "align":
        values["job"] = values.pop("task")
    if values.pop("no_vad", False):
        values["vad"] = False
    if "hotwords" in values:
        values["hotwords"] = list(DecodingOptions(hotwords=values["hotwords"]).hotwords)
    if values.pop("vad_and_fallback", False):
        return values, ["row_languages"]
    return values | {"vad": False, "temperature": [0]}, ["row_languages", "vad", "temperature"]
