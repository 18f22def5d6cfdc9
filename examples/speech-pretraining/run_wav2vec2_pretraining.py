#!/usr/bin/env python
"""wav2vec2 pretraining. `--config_name small.json`, from this folder, trains a small model from scratch.

This is `optimum-gaudi pretrain`; `--help` has the flags. The steps are in optimum_gaudi/recipes/pretraining.py.
"""

import sys

from optimum_gaudi.cli import main
from optimum_gaudi.utils import check_min_version

check_min_version("0.1.0")

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
