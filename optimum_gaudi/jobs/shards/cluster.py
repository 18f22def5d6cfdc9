"""Handing shards to a Dask cluster, which starts them, and starts again those whose worker dies."""

import logging
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tqdm.auto import tqdm

from ...backends import select_backend
from ...data.corpora.archives.finding import Archive
from ...errors import UsageError, first_line, import_extra
from ...log import logger
from ...workers.cores import own_cores
from .running import Plan, ShardRun
from .split import MOST_SHARDS, Shard

LOCAL = "local"
_FEWEST_SHARDS, _CLIPS_PER_SHARD, _MOST_ROUNDS = 32, 5000, 10
_KEPT: dict[str, tuple[Any, Any]] = {}
"""On a worker: its latest plan and its latest model, each with what it was made for."""
_ONE_AT_A_TIME = threading.Lock()


def shards_for(plan: Plan) -> int:
    """It depends on the inputs alone, so that a job goes on with a cluster of any size."""
    units, archives = len(plan.split.units), sum(isinstance(unit, Archive) for unit in plan.split.units)
    return min(max(_FEWEST_SHARDS, archives + (units - archives) // _CLIPS_PER_SHARD), units or 1, MOST_SHARDS)


def run_on_cluster(address: str, make_plan: Callable[[], Plan], plan: Plan, place: str) -> int:
    """Every shard of every model. Returns how many shards each has."""
    dask, total, run = import_extra("distributed", "dask", "--dask"), shards_for(plan), uuid.uuid4().hex
    models, rounds, shards = range(len(plan.work.jobs)), Counter[Shard](), dict[Any, Shard]()
    with (
        _client(dask, address, str(plan.work.jobs[0].run.device)) as client,
        tqdm(total=total * len(models), unit="shard", leave=False, disable=None) as bar,
    ):
        for model in models:

            def submit(shard: Shard, model: int = model) -> Any:
                future = client.submit(
                    _task, run, os.getcwd(), make_plan, model, shard, place, rounds[shard] > 0, pure=False
                )
                shards[future] = shard
                return future

            for future in (
                running := dask.as_completed([submit(Shard(number, total)) for number in range(total)], client.loop)
            ):
                shard = shards.pop(future)
                try:
                    future.result()
                    bar.update()
                except dask.KilledWorker:
                    rounds[shard] += 1
                    if rounds[shard] > _MOST_ROUNDS or len(rounds) > max(total // 2, _MOST_ROUNDS):
                        raise UsageError(
                            "Dask's workers keep dying. See their logs, and run the command again."
                        ) from None
                    logger.warning("%s keeps killing its worker, so its clips now run one by one.", shard)
                    running.add(submit(shard))
                except CancelledError as error:
                    raise UsageError(
                        f"The Dask cluster is gone ({first_line(error)}). Run the command again."
                    ) from None
    return total


def _task(run: str, folder: str, make_plan: Any, model: int, shard: Shard, place: str, is_careful: bool) -> None:
    with _ONE_AT_A_TIME:
        if not os.path.isdir(folder):
            raise UsageError(f"A Dask worker has no folder {folder}. Start the job in one that all machines share.")
        os.chdir(folder)
        logger.setLevel(logging.WARNING)
        plan = _kept("plan", run, make_plan)
        job, part = plan.work.jobs[model], ShardRun(plan, model, shard, place)
        part.run(
            lambda kept: _kept("model", (part.identity, job.run), lambda: job.load(kept)), run if is_careful else None
        )


def _kept(kind: str, made_for: Any, make: Callable[[], Any]) -> Any:
    if kind not in _KEPT or _KEPT[kind][0] != made_for:
        _KEPT.pop(kind, None)  # Its memory goes first.
        _KEPT[kind] = made_for, make()
    return _KEPT[kind][1]


@contextmanager
def _client(dask: Any, address: str, device: str) -> Iterator[Any]:
    if address == LOCAL:
        with (
            import_module("dask.config").set({"distributed.nanny.pre-spawn-environ": {}}),  # Those would stay set here.
            _local_cluster(dask, device) as cluster,
            dask.Client(cluster, set_as_default=False) as client,
        ):
            yield client
        return
    try:
        client = dask.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"No Dask scheduler answers at {address} ({first_line(error)}). Check it, or say {LOCAL}."
        ) from None
    with client:
        if not client.nthreads():
            logger.info("The Dask cluster has no worker yet. The job begins when one joins.")
        yield client


def _local_cluster(dask: Any, device: str) -> Any:
    """A worker for each card, on loopback."""
    cards = select_backend(device.partition(":")[0]).environments()
    shared = {"LOCAL_WORLD_SIZE": str(len(cards)), "OMP_NUM_THREADS": str(max(own_cores() // len(cards), 1))}
    shared["OMP_NUM_THREADS"] = shared["MKL_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", shared["OMP_NUM_THREADS"])
    shared |= {"TRANSFORMERS_VERBOSITY": os.environ.get("TRANSFORMERS_VERBOSITY", "error")}
    shared |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = loopback | {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    workers = {str(n): {"cls": dask.Nanny, "options": options | {"env": shared | card}} for n, card in enumerate(cards)}
    return dask.SpecCluster(
        workers, {"cls": dask.Scheduler, "options": loopback | {"port": 0}}, silence_logs=logging.ERROR
    )
