"""The package's logger: standard error by default, the application's handlers once it has any."""

import logging
import os
import sys

from tqdm.auto import tqdm

from .printable import printable


class _DefaultHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
            tqdm.write(f"[optimum-gaudi] {level}{record.getMessage()}", file=sys.stderr)


def _as_text(record: logging.LogRecord) -> bool:
    """Ids, paths and texts are among the arguments."""
    message = record.getMessage()
    if (safe := printable(message)) != message:
        record.msg, record.args = safe, ()
    return True


logger = logging.getLogger("optimum_gaudi")
logger.addFilter(_as_text)
logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
