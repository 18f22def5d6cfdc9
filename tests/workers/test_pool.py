"""Worker processes by themselves: shared memory, deaths, and how many there are."""

import os
import signal
import socket
import time
from contextlib import closing

import numpy as np
import pytest

from optimum_gaudi.workers import cores, patience, pool, process
from optimum_gaudi.workers.parcels import Arena, Inherited
from optimum_gaudi.workers.pool import Processes, WorkerError

pytestmark = needs_linux = pytest.mark.skipif(not pool.CAN_FORK, reason="needs Linux")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    sum(range(10**15))  # It holds the GIL, as native code may.


def test_arrays_cross_in_shared_memory_until_it_is_full_and_free_it_when_dropped():
    arena, arrays = Arena(1 << 20, Inherited(())), [np.full(75_000, number, np.float32) for number in range(5)]
    parcels = [arena.pack(array, True) for array in arrays]
    assert [len(pickled) < 1000 for pickled, _ in parcels] == [True, True, True, False, False]
    received = list(map(arena.unpack, parcels))
    slice_of_first = received.pop(0)[5:9]
    assert not arena.pack(arrays[4], True)[1]
    del received[0]
    assert arena.unpack(parcel := arena.pack(arrays[4], True))[0] == 4 and parcel[1]
    assert not slice_of_first.any() and all(map(np.array_equal, received, arrays[2:]))


def test_results_are_right_when_shared_memory_runs_out(monkeypatch):
    monkeypatch.setattr(process, "BYTES_OUT", 1 << 20)
    with closing(Processes(2, ())) as workers:
        results = [workers.submit(np.full, 60_000 + 9000 * size, size, shares=True) for size in range(20)]
        assert all((each.result() == size).all() for size, each in enumerate(results))


def test_what_was_inherited_is_not_copied():
    unpicklable = {"key": lambda: 7}
    with closing(Processes(1, [unpicklable])) as workers:
        assert workers.submit(len, unpicklable).result() == 1
        assert workers.submit(tuple, [unpicklable]).result()[0] is unpicklable


@pytest.mark.parametrize(("fault", "words"), [(crash, "crashed .Killed"), (hang, "hung")])
def test_only_the_call_that_a_worker_dies_in_fails(monkeypatch, fault, words):
    monkeypatch.setattr(patience, "SECONDS", 0.5)
    with closing(Processes(1, ())) as workers:
        first = workers.pids
        before, bad, after = [workers.submit(abs, -n) for n in range(9)], workers.submit(fault), workers.submit(abs, -9)
        assert [each.result() for each in (*before, after)] == list(range(10)) and workers.pids != first
        with pytest.raises(WorkerError, match=words):
            bad.result()


def read_slowly(size):
    patience.allow_reading(size)
    time.sleep(0.3)


def test_a_large_file_may_take_longer(monkeypatch):
    monkeypatch.setattr(patience, "SECONDS", 0.1)
    with closing(Processes(1, ())) as workers:
        assert workers.submit(read_slowly, 10**9).exception() is None
        assert str(workers.submit(read_slowly, 1000).exception()) == "hung"


def test_an_error_keeps_its_type_and_says_where_it_was():
    with closing(Processes(1, ())) as workers:
        error = workers.submit(int, "x").exception()
        assert isinstance(error, ValueError) and "Traceback" in error.__notes__[0]
        assert "pickle" in str(workers.submit(socket.socket).exception())
    assert isinstance(workers.submit(abs, 1).exception(), InterruptedError)


def test_a_worker_keeps_no_connection_open_and_outlives_signals_to_the_group():
    ours, theirs = socket.socketpair()
    with closing(Processes(1, ())) as workers, theirs:
        (pid,) = workers.pids
        ours.close()
        theirs.settimeout(10)
        assert theirs.recv(1) == b""
        os.kill(pid, signal.SIGINT), os.kill(pid, signal.SIGTERM)
        assert workers.submit(os.getpid).result() == pid
    assert not os.path.exists(f"/proc/{pid}")


@pytest.mark.parametrize(
    ("own", "launchers", "ranks", "groups", "files", "expected"),
    [
        (160, 160, 8, "0::/", {}, 20),
        (4, 4, 8, "0::/", {}, 1),
        (20, 160, 8, "0::/", {}, 20),
        (64, 64, 1, "0::/", {"cpu.max": "max 100000"}, 64),
        (64, 64, 1, "0::/not/mounted", {"cpu.max": "250000 100000"}, 3),
        (64, 64, 2, "0::/job/step", {"job/cpu.max": "800000 100000", "job/step/cpu.max": "max 100000"}, 4),
        (
            64,
            64,
            1,
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        (64, 64, 1, "3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_the_cores_are_this_ranks_share(monkeypatch, tmp_path, own, launchers, ranks, groups, files, expected):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert cores.own_cores() == expected
