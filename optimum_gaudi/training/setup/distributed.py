"""Settings that let accelerate's DDP, FSDP and DeepSpeed run a ported model."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from accelerate import DistributedType, PartialState
from transformers.training_args import ParallelMode

from ...errors import UsageError
from ...models.port import static_head


def choose_ddp_options(model: Any, args: Any) -> None:
    """A ported model runs every layer, so DDP's search for unused parameters, which reads the device, is spared."""
    if args.ddp_find_unused_parameters is None and (head := static_head(model)):
        args.ddp_find_unused_parameters = head.has_idle_parameters()


@contextmanager
def fsdp_allowed_on_cpu(args: Any) -> Iterator[None]:
    """Around building the Accelerator, which passes over FSDP on a CPU although FSDP2 runs there."""
    state = PartialState() if args.is_sharded else None
    disguised = state is not None and state.distributed_type == DistributedType.MULTI_CPU
    if state is not None and disguised:
        state.distributed_type = DistributedType.MULTI_GPU
    try:
        yield
    finally:
        if state is not None and disguised and state.distributed_type == DistributedType.MULTI_GPU:
            state.distributed_type = DistributedType.MULTI_CPU


def check_sharding(args: Any) -> None:
    """Call it once the arguments have joined the process group, and before a model is loaded."""
    if args.is_sharded and args.parallel_mode != ParallelMode.DISTRIBUTED:
        raise UsageError(
            "FSDP or DeepSpeed was asked for, but this process is not part of a distributed run. "
            "Start it with torchrun or examples/gaudi_spawn.py, or drop --fsdp and --deepspeed."
        )
    if args.deepspeed and args.use_cpu:
        # On other devices accelerate does this. Without it DeepSpeed counts one rank.
        import_module("deepspeed").init_distributed("gloo", auto_mpi_discovery=False)
