"""The package's logger: standard error by default, the application's handlers once it has any."""

import logging
import os
import sys

from tqdm.auto import tqdm


class _DefaultHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
            tqdm.write(f"[optimum-gaudi] {level}{record.getMessage()}", file=sys.stderr)


logger = logging.getLogger("optimum_gaudi")
logger.addHandler(_DefaultHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
