"""Where a server listens, and what it accepts."""

from dataclasses import dataclass, field

from ..errors import UsageError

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
    idle_seconds: float = 60
    """How long a client may leave its upload or our reply stalled."""

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise UsageError(f"--port is {self.port}. Choose one from 1 to 65535, or 0 for any that is free.")
        for name in ("max_upload_mb", "max_audio_seconds", "max_queue"):
            if not getattr(self, name) > 0:
                raise UsageError(f"--{name} is {getattr(self, name)}. Give a number above 0.")
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise UsageError(
                f"The key in --api_key or {KEY_VARIABLE} is empty, or no header could carry it. "
                "Use ASCII with no space at either end."
            )
