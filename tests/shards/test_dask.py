"""A real cluster of two worker processes, on loopback. The oracle is the single job."""

import os
import signal
import sys
import time

import pytest

from optimum_gaudi.cli import main

from ..processes import start_process

pytestmark = pytest.mark.slow


def watch(folder):
    """On a worker. It notes each load and each clip, and dies on a clip for which there is a file."""
    from optimum_gaudi.inference.loading import Model
    from optimum_gaudi.jobs.shards import running, store

    def note(text):
        with (folder / "log").open("a") as log:
            log.write(f"{text}\n")

    def load(model, parts=Model.recognizer_parts):
        note(f"load {os.getpid()}")
        return parts(model)

    def encoded(shard, pipeline, digests, clip, result, worker=os.getpid(), encode=running.ShardRun._encoded):  # noqa: B008
        if (once := folder / f"{clip.id}.once").exists() or (folder / f"{clip.id}.always").exists():
            once.unlink(missing_ok=True)
            os.kill(worker, signal.SIGKILL)
        while (folder / f"{clip.id}.wait").exists():
            time.sleep(0.05)
        note(clip.id)
        return encode(shard, pipeline, digests, clip, result)

    Model.recognizer_parts, running.ShardRun._encoded, store.PACK_SECONDS = load, encoded, 0.05


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    import dask
    import distributed

    folder = tmp_path_factory.mktemp("cluster")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **loopback) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.register_worker_callbacks(lambda: watch(folder))
        yield cluster.scheduler_address, folder


def client(words):
    sys.exit(main(words))


def test_a_killed_client_and_a_killed_worker_do_no_harm(run, cluster, checkpoint, corpus, tmp_path):
    (address, folder), output = cluster, tmp_path / "a.jsonl"
    words = ["transcribe", str(corpus), f"--dask={address}", f"--output={output}"]
    (folder / "clip09.wait").touch()
    process, deadline = (
        start_process(client, [*words, f"--model={checkpoint}", "--dtype=float32", "--batch_size=1"]),
        time.time() + 120,
    )
    while not (folder / "log").exists() or (folder / "log").read_text().count("clip") < 6:
        assert time.time() < deadline and process.is_alive()
        time.sleep(0.05)
    process.kill()
    (folder / "clip09.wait").unlink()
    run(*words)
    expected, log = run("transcribe", corpus, "--format=jsonl"), (folder / "log").read_text().splitlines()
    loads = [line for line in log if line.startswith("load")]
    assert output.read_text() == expected and len(loads) == len(set(loads)) <= 2 and len(log) - len(loads) <= 19 + 2
    (folder / "clip07.once").touch()
    run(*words, "--overwrite")
    assert output.read_text() == expected and not (folder / "clip07.once").exists()


def test_a_file_that_always_kills_its_worker_is_reported_and_the_rest_finish(run, cluster, corpus, caplog):
    address, folder = cluster
    (folder / "clip03.always").touch()
    clips = sorted(corpus.glob("*.wav"))[:6]
    found = run("transcribe", *clips, "--dask", address, status=1)
    assert found == run("transcribe", *clips[:3], *clips[4:]) and "clip03.wav killed its Dask worker" in caplog.text


def test_a_local_cluster_scores_as_one_process_does(run, corpus):
    assert run("evaluate", corpus, "--dask=local").splitlines()[:2] == run("evaluate", corpus).splitlines()[:2]
