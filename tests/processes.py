"""Real processes, forked from one server that has already imported the libraries."""

import fcntl
import multiprocessing
import os
import socket
import tempfile
import time

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.helpers", "optimum_gaudi.recipes.ctc", "matplotlib.figure", "torch._dynamo"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_process(function, *args, **environment):
    (process := _CONTEXT.Process(target=_enter, args=(environment, function, args, {}))).start()
    return process


def run_processes(function, *args, ranks=None, timeout=120, **kwargs):
    """The exit status of `function` in one process, or in each of `ranks` joined over loopback. A hang fails."""
    environments = [{}]
    if ranks:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        job |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        environments = [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    processes = [_CONTEXT.Process(target=_enter, args=(each, function, args, kwargs)) for each in environments]
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        assert not any(process.is_alive() for process in processes), f"still running after {timeout} s"
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            process.kill()
    return [process.exitcode for process in processes]


def _enter(environment, function, args, kwargs):
    os.environ.update({name: str(value) for name, value in environment.items()})
    multiprocessing.set_start_method("fork", force=True)  # What a loader's workers get outside the tests.
    torch.set_num_threads(1)
    function(*args, **kwargs)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


class Noted:
    """A list of strings to which forks can append."""

    def __init__(self):
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)

    def append(self, text):
        self._file.write(f"{text}\n".encode())

    def clear(self):
        self._file.truncate(0)

    def __iter__(self):
        return iter(os.pread(self._file.fileno(), 1 << 24, 0).decode().splitlines())

    def __getitem__(self, index):
        return list(self)[index]

    def __len__(self):
        return sum(1 for _ in self)

    def __eq__(self, other):
        return list(self) == other

    def __repr__(self):
        return repr(list(self))
