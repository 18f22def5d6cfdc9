#!/usr/bin/env python
"""Whisper fine-tuning, under the name and with the flags of optimum-habana's example.

This is `optimum-gaudi finetune-seq2seq`; `--help` has the flags. The steps are in optimum_gaudi/recipes/seq2seq.py.
"""

import sys

from optimum_gaudi.cli import main
from optimum_gaudi.utils import check_min_version

check_min_version("0.1.0")

if __name__ == "__main__":
    sys.exit(main(["finetune-seq2seq", *sys.argv[1:]]))
