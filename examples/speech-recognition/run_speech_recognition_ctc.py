#!/usr/bin/env python
"""CTC fine-tuning, under the name and with the flags of optimum-habana's example.

This is `optimum-gaudi finetune`; `--help` has the flags. The steps are in optimum_gaudi/recipes/ctc/__init__.py.
"""

import sys

from optimum_gaudi.cli import main
from optimum_gaudi.utils import check_min_version

check_min_version("0.1.0")

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
