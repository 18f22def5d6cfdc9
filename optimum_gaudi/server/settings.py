"""Where a server listens, and what it accepts."""

import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import UsageError
from ..inference.options import CueOptions

KEY_VARIABLE = "OPTIMUM_GAUDI_API_KEY"


@dataclass(frozen=True)
class Settings:
    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_upload_mb: float = 256
    max_audio_seconds: float = 4 * 3600
    max_queue: int = 64
    """Requests from their first byte to their last."""
    max_sessions: int = 128
    max_idle_seconds: float = 300
    """Of a live session."""
    delta_seconds: float = 0.8
    """The least audio between two drafts of a turn. 0 is for none."""
    idle_seconds: float = 60
    """How long a client may leave its upload or our reply stalled."""
    allow_keyless: bool = False
    allowed_hosts: Sequence[str] = ()
    """Names under which a server without a key answers, beside addresses and names without a dot."""
    allowed_origins: Sequence[str] = ()
    """The sites whose pages may use it."""
    cues: CueOptions = field(default_factory=CueOptions)

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UsageError(f"--port is {self.port}. Choose one from 1 to 65535, or 0 for any that is free.")
        for name in ("max_upload_mb", "max_audio_seconds", "max_queue", "max_sessions", "max_idle_seconds"):
            if not getattr(self, name) > 0:
                raise UsageError(f"--{name} is {getattr(self, name)}. Give a number above 0.")
        if not (self.delta_seconds == 0 or self.delta_seconds >= 0.1):
            raise UsageError(f"--delta_seconds is {self.delta_seconds}. Give 0.1 or more, or 0 for no drafts.")
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise UsageError(
                f"The key in --api_key or {KEY_VARIABLE} is empty, or no header could carry it. "
                "Use ASCII with no space at either end."
            )
        if key is None and not self.allow_keyless and not _is_loopback(self.host):
            raise UsageError(
                f"On {self.host or 'every address'}, whoever reaches this machine could use the server. "
                f"Set {KEY_VARIABLE}, or add --allow_keyless."
            )
        for host in self.allowed_hosts:
            if not re.fullmatch(r"\*|(\*\.)?[\w.-]+", host):
                raise UsageError(f"--allowed_hosts has {host!r}. Give a name without a port, such as speech.example.")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/\s*]+/?", origin, re.IGNORECASE):
                raise UsageError(f"--allowed_origins has {origin!r}. Give a site such as https://app.example:8443.")

    @property
    def origins(self) -> list[str]:
        """As browsers spell them."""
        return [
            re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each.lower().rstrip("/"))
            for each in self.allowed_origins
        ]

    @property
    def model_name(self) -> str:
        """What clients are told. A folder's path is none of their business."""
        folder = os.path.expanduser(self.model)
        return os.path.basename(os.path.abspath(folder)) if os.path.exists(folder) else self.model


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
