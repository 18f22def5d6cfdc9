"""Commands that torchrun has started several times."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from ..bridge_environment import choose_card

_JOB = ("command", "inputs", "data", "split", "model", "output")


def shared(run: Callable[[argparse.Namespace, Any], int]) -> Callable[[argparse.Namespace], int]:
    """`run` is called in the first process only, with the `Crew` that the others belong to."""

    def run_once(options: argparse.Namespace) -> int:
        if not (options.is_the_process and _is_launched()):
            return run(options, None)
        from ..backends.cuda import choose_gpu
        from ..jobs.crew import joined

        choose_card(local_rank := int(os.environ.get("LOCAL_RANK", 0)))
        if options.device in ("auto", "cuda"):
            choose_gpu(local_rank)
        with joined([str(getattr(options, name, None)) for name in _JOB]) as crew:
            return run(options, crew) if crew.is_leader else crew.follow()

    return run_once


def _is_launched() -> bool:
    size = os.environ.get("WORLD_SIZE", "")
    return size.isdecimal() and int(size) > 1 and all(name in os.environ for name in ("RANK", "MASTER_ADDR"))
