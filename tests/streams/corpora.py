"""Corpora of tones in the layouts that stream, and runs that note their batches."""

import io
import json
import os
import signal

import numpy as np
import soundfile

from optimum_gaudi.cli import main
from optimum_gaudi.training.batches.planned import PlannedBatches

from ..helpers import finetune_command, tones
from ..shards.formats import tar_of

_WORDS, _FOR_TRAINING = ["ab", "cab", "dab", "bad", "cd", "abcd", "dc"], PlannedBatches.for_training


def rows(count, prefix="c", most_words=3):
    """Each with an id, a text, a speaker and a WAV file that no other has."""
    random, found = np.random.default_rng([*prefix.encode()]), []
    for number in range(count):
        text = " ".join(random.choice(_WORDS, random.integers(1, most_words + 1)))
        samples = tones(text) + random.normal(0, 0.01, 1600 * len(text))
        soundfile.write(file := io.BytesIO(), samples, 16_000, format="WAV")
        found.append(
            {"id": f"{prefix}{number}", "text": text, "speaker": f"{prefix}-s{number % 7}", "wav": file.getvalue()}
        )
    return found


def parts(clips, sizes):
    ends = np.cumsum(sizes).tolist()
    return enumerate(clips[end - size : end] for size, end in zip(sizes, ends, strict=True))


def _line(row, **more):
    return json.dumps({name: row[name] for name in row if name != "wav"} | more) + "\n"


def webdataset(folder, clips, sizes, name="part", mode="w"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, some in parts(clips, sizes):
        members = [
            x for row in some for x in ((f"{row['id']}.json", _line(row).encode()), (f"{row['id']}.wav", row["wav"]))
        ]
        tar_of(folder / f"{name}-{number:03}.{'tar' if mode == 'w' else 'tar.gz'}", members, mode)
    return folder


def compressed(folder, clips, sizes):
    return webdataset(folder, clips, sizes, mode="w:gz")


def nemo(folder, clips, sizes):
    folder.mkdir(parents=True)
    with (folder / "tarred_audio_manifest.json").open("w") as manifest:
        for number, some in parts(clips, sizes):
            tar_of(folder / f"audio_{number}.tar", [(f"{row['id']}.wav", row["wav"]) for row in some])
            manifest.writelines(
                _line(x, audio_filepath=f"{x['id']}.wav", duration=len(x["text"]) / 10, shard_id=number) for x in some
            )
    return folder


def parquet(folder, clips, sizes):
    import pyarrow.parquet

    folder.mkdir(parents=True)
    for number, some in parts(clips, sizes):
        table = [
            {x: row[x] for x in row if x != "wav"} | {"audio": {"bytes": row["wav"], "path": None}} for row in some
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), folder / f"train-{number:05}.parquet", 16)
    return folder


def files(folder, clips, sizes=None):
    folder.mkdir(parents=True)
    for row in clips:
        (folder / f"{row['id']}.wav").write_bytes(row["wav"])
    (folder / "metadata.jsonl").write_text("".join(_line(row, file_name=f"{row['id']}.wav") for row in clips))
    return folder / "metadata.jsonl"


def noting(noted, killed_at=None):
    def for_training(batches, inputs):
        if batches.trainer.state.global_step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        dataset = batches._dataset_of(inputs)
        if "step" in inputs or inputs["clips"].max() >= 0:  # Else it warms up.
            ids = [dataset.clips[index].id for index in inputs["clips"].tolist() if index >= 0]
            noted.append(json.dumps([list(inputs[dataset.frontend.input_name].shape), ids]))
        return _FOR_TRAINING(batches, inputs)

    return for_training


def ids_in(noted):
    return [id for line in noted for id in json.loads(line)[1]]


def command(checkpoint, corpus, output, *more, **flags):
    usual = {"device": "cpu", "bf16": False, "max_steps": None, "num_train_epochs": 1, "shuffle_buffer_size": 20}
    return finetune_command(checkpoint, corpus, output, **usual | flags) + list(map(str, more))


def train(checkpoint, corpus, output, *more, **flags):
    assert main(command(checkpoint, corpus, output, *more, **flags)) == 0
    return json.loads((output / "all_results.json").read_text())


class _Log:
    def __init__(self, path):
        self._path = path

    def append(self, line):
        with open(self._path, "a") as file:
            file.write(line + "\n")


def run_noting(words, log, killed_at=None):
    """In a process of its own. Each rank's batches go to a file that ends in its number."""
    PlannedBatches.for_training = noting(_Log(f"{log}{os.environ.get('RANK', 0)}"), killed_at)
    if status := main(words):
        raise SystemExit(status)
