"""Run a training script on several cards. Takes optimum-habana's flags, and hands over to torchrun or DeepSpeed.

Usage: python examples/gaudi_spawn.py --world_size 8 SCRIPT [the script's flags]
"""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path


def launcher_command(argv: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--world_size", type=int, default=1, help="processes on this host, one per card")
    parser.add_argument("--hostfile", help="lines of `HOST slots=N`, for DeepSpeed's launcher; replaces --world_size")
    launchers = parser.add_mutually_exclusive_group()
    launchers.add_argument("--use_mpi", action="store_true", help="no effect: torchrun starts the processes")
    launchers.add_argument("--use_deepspeed", action="store_true", help="use DeepSpeed's launcher")
    parser.add_argument("--master_port", type=int, default=29500)
    parser.add_argument("script")
    parser.add_argument("script_flags", nargs=argparse.REMAINDER)
    options = parser.parse_args(argv)

    if options.world_size < 1:
        parser.error(f"--world_size is {options.world_size}. Set it to 1 or more.")
    for path in filter(None, (options.script, options.hostfile)):
        if not Path(path).is_file():
            parser.error(f"{path} does not exist. Correct the path.")
    job = [f"--master_port={options.master_port}", options.script, *options.script_flags]
    if not (options.use_deepspeed or options.hostfile):
        hosts = ["--nnodes=1", "--master_addr=127.0.0.1", f"--nproc_per_node={options.world_size}"]
        return [sys.executable, "-m", "torch.distributed.run", *hosts, *job]
    if find_spec("deepspeed") is None:
        parser.error(
            "--use_deepspeed and --hostfile need DeepSpeed's launcher. Install it, or run torchrun on each host."
        )
    # Without a hostfile of ours it would look for one of its own.
    hosts = [f"--hostfile={options.hostfile or os.devnull}"]
    if not options.hostfile:
        hosts += ["--num_nodes=1", "--master_addr=127.0.0.1", f"--num_gpus={options.world_size}"]
    return [sys.executable, "-m", "deepspeed.launcher.runner", *hosts, "--no_local_rank", *job]


if __name__ == "__main__":
    command = launcher_command(sys.argv[1:])
    os.execv(command[0], command)  # Not a child process: signals and the exit status are the launcher's own.
