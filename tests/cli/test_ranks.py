"""One job on several processes, against the same job in one."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import soundfile

from optimum_gaudi.cli import main
from optimum_gaudi.inference.pipelines.base import Pipeline
from optimum_gaudi.jobs.shards import store

from ..helpers import write_corpus
from ..processes import free_port, run_processes

pytestmark = pytest.mark.slow
ALONE = ["--device", "cpu", "--dtype", "float32", "--batch_size", "1"]


def rank(folder, words, dies=False):
    """As under torchrun. If the job `dies`, each is killed after three clips."""
    own, run = int(os.environ["RANK"]), Pipeline.run
    for number in (1, 2):
        os.dup2(os.open(folder / f"{own}.{number}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)

    def noted(pipeline, clips, then=None):
        (folder / f"{own}.seconds").write_text(str(sum(clip.duration for clip in clips)))
        for count, result in enumerate(run(pipeline, clips, then)):
            if dies and count == 3:
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGKILL)
            yield result

    store.PACK_SECONDS = 0.01
    Pipeline.run, sys.argv = noted, ["optimum-gaudi", *(str(word).replace("{rank}", str(own)) for word in words)]
    sys.exit(main())


def alone(capsys, *words):
    assert main(list(map(str, words))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("ranks", [2, 3])
def test_evaluate_gives_the_rows_and_the_wer_of_one_process(checkpoint, corpus, tmp_path, capsys, ranks):
    words = ["evaluate", corpus, "--split", "all", "--model", checkpoint, *ALONE, "--json", "--output"]
    expected = json.loads(alone(capsys, *words, tmp_path / "one.csv"))
    assert run_processes(rank, tmp_path, [*words, tmp_path / "many.csv"], ranks=ranks) == [0] * ranks
    assert json.loads((tmp_path / "0.1").read_text()) | {"rtfx": 0} == expected | {"rtfx": 0}
    assert (tmp_path / "many.csv").read_text() == (tmp_path / "one.csv").read_text()
    shares = [float((tmp_path / f"{own}.seconds").read_text()) for own in range(ranks)]
    longest = max(soundfile.info(path).duration for path in corpus.glob("*.wav"))
    assert sum(shares) == pytest.approx(expected["audio_seconds"]) and max(shares) - min(shares) <= longest
    assert (tmp_path / "1.1").read_text() == ""


@pytest.mark.parametrize("goes_on_with", [3, 1])
def test_a_killed_job_goes_on_with_any_number(checkpoint, corpus, tmp_path, capsys, goes_on_with):
    words = ["transcribe", corpus, "--model", checkpoint, *ALONE, "--format", "jsonl"]
    expected, words = alone(capsys, *words), [*words, "--output", tmp_path / "out.jsonl"]
    assert run_processes(rank, tmp_path, words, True, ranks=2) == [-signal.SIGKILL] * 2
    assert run_processes(rank, tmp_path, words, ranks=goes_on_with) == [0] * goes_on_with
    assert (tmp_path / "out.jsonl").read_text() == expected and not list(tmp_path.glob("*.shards"))
    seconds = [json.loads(line)["duration"] for line in expected.splitlines()]
    redone = sum(float((tmp_path / f"{own}.seconds").read_text()) for own in range(goes_on_with))
    assert redone < sum(seconds) - 6 * min(seconds) + 1e-6


def test_ranks_share_out_only_what_the_output_lacks(checkpoint, corpus, tmp_path, capsys):
    words, clips = ["transcribe", "--model", checkpoint, *ALONE, "--output"], sorted(corpus.glob("*.wav"))
    alone(capsys, *words, tmp_path / "one.jsonl", *clips)
    alone(capsys, *words, tmp_path / "many.jsonl", *clips[:15])
    assert run_processes(rank, tmp_path, [*words, tmp_path / "many.jsonl", *clips], ranks=2) == [0, 0]
    assert (tmp_path / "many.jsonl").read_text() == (tmp_path / "one.jsonl").read_text()
    shares = [float((tmp_path / f"{own}.seconds").read_text()) for own in (0, 1)]
    assert sum(shares) == pytest.approx(sum(soundfile.info(path).duration for path in clips[15:]))


def test_a_bad_clip_and_a_mistake_are_reported_once(checkpoint, tmp_path):
    data = write_corpus(tmp_path / "data")
    (data / "clip03.wav").write_bytes(b"no audio")
    assert run_processes(rank, tmp_path, ["transcribe", data, "--model", checkpoint, *ALONE], ranks=2) == [1, 0]
    assert len((tmp_path / "0.1").read_text().splitlines()) == 18 and "clip03" in (tmp_path / "0.2").read_text()
    for mistake in ([tmp_path / "nowhere"], [data, "--prompt", "a"]):
        assert run_processes(rank, tmp_path, ["transcribe", *mistake, "--model", checkpoint], ranks=2) == [2, 0]
        assert "error" in (tmp_path / "0.2").read_text() and "error" not in (tmp_path / "1.2").read_text()


def test_ranks_with_inputs_of_their_own_each_do_their_job(checkpoint, corpus, tmp_path, capsys):
    words = ["transcribe", "--model", checkpoint, *ALONE]
    assert run_processes(rank, tmp_path, [*words, corpus / "clip0{rank}.wav"], ranks=2) == [0, 0]
    for own in (0, 1):
        assert (tmp_path / f"{own}.1").read_text() == alone(capsys, *words, corpus / f"clip0{own}.wav")


def test_rows_of_a_parquet_file_reach_the_other_rank(checkpoint, corpus, tmp_path, capsys):
    import pyarrow.parquet

    audio = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(corpus.glob("*.wav"))[:4]]
    pyarrow.parquet.write_table(pyarrow.table({"audio": audio, "text": ["a"] * 4}), tmp_path / "test.parquet")
    words = ["transcribe", tmp_path / "test.parquet", "--model", checkpoint, *ALONE]
    assert run_processes(rank, tmp_path, words, ranks=2) == [0, 0]
    assert (tmp_path / "0.1").read_text() == alone(capsys, *words)


def test_torchrun_itself(checkpoint, corpus, capsys):
    words = ["transcribe", str(corpus), "--model", str(checkpoint), *ALONE]
    launcher = [
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    command, environment = (
        [sys.executable, "-m", *launcher, "-m", "optimum_gaudi", *words],
        {"GLOO_SOCKET_IFNAME": "lo"},
    )
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, alone(capsys, *words)), result.stderr
