"""Jobs in several parts: the flags for that, and commands that torchrun has started several times."""

import argparse
import hashlib
import os
from collections.abc import Callable
from typing import Any

from ..bridge_environment import choose_card
from ..errors import UsageError
from .parser import Parser

_JOB = ("command", "inputs", "data", "split", "model", "output", "shard")


def add_spreading_flags(parser: Parser) -> None:
    parser.flag(
        "shard", metavar="I/N", help="do part I of N, counted from 0, into the shared folder --output; see merge"
    )
    parser.flag("dask", metavar="ADDRESS", help="divide the job over this Dask cluster; local has a worker per card")
    add_store_flag(parser)


def add_store_flag(parser: Parser) -> None:
    parser.flag(
        "allowed_stores", nargs="+", metavar="URL", help="other stores that a manifest may name, as s3://bucket"
    )


def shared(run: Callable[[argparse.Namespace, Any], int]) -> Callable[[argparse.Namespace], int]:
    """`run` gets the `Ranks` that have the same job, or None."""

    def run_together(options: argparse.Namespace) -> int:
        if not (options.is_the_process and _is_launched()):
            return run(options, None)
        from ..backends.cuda import choose_gpu
        from ..jobs.shards.ranks import Ranks

        choose_card(local_rank := int(os.environ.get("LOCAL_RANK", 0)))
        if options.device in ("auto", "cuda"):
            choose_gpu(local_rank)
        ranks = Ranks(hashlib.sha256(ascii([getattr(options, name, None) for name in _JOB]).encode()).hexdigest())
        if not ranks.have_one_job:
            return run(options, None)
        try:
            return run(options, ranks)
        except UsageError as error:
            if ranks.rank == 0:
                raise
            ranks.finish(str(error))
            return 0

    return run_together


def _is_launched() -> bool:
    size = os.environ.get("WORLD_SIZE", "")
    return size.isdecimal() and int(size) > 1 and all(name in os.environ for name in ("RANK", "MASTER_ADDR"))
