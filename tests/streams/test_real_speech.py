"""Streams and `filter` on real recordings. `pytest -s` prints the figures."""

import json
import re
import shlex

import numpy as np
import pytest
import soundfile

from optimum_gaudi.cli import main
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

from ..helpers import REAL_MODEL, ROOT, finetune, read_all
from ..shards.formats import write_webdataset
from ..test_long_runs import DIGITS_RECIPE

pytestmark = pytest.mark.long


def clips_of(folder, split=None):
    return Corpus.open(folder, ReadOptions()).select(split)


def test_the_digits_from_s3_reach_the_local_wer(speech, s3, tmp_path):
    for split in ("train", "test"):
        (folder := tmp_path / "digits" / split).mkdir(parents=True)
        write_webdataset(clips_of(speech / "digits", split), folder, 100)
    flags = DIGITS_RECIPE | {"mask_time_prob": 0, "max_graphs": 8, "save_strategy": "no"}
    streamed = finetune(REAL_MODEL, s3.put(tmp_path / "digits", "digits"), tmp_path / "streamed", **flags)
    local = finetune(REAL_MODEL, speech / "digits", tmp_path / "local", **flags)
    print([(each["eval_wer"], each["train_graphs"], each["eval_samples"]) for each in (streamed, local)])
    assert streamed["eval_wer"] <= local["eval_wer"] + 0.02 and streamed["train_graphs"] == local["train_graphs"]


@pytest.mark.parametrize(("sampled", "buffer", "margin"), [(4000, 2000, 0.03), (200, 200, 0.06)])
def test_padding_is_close_to_the_planned_runs(speech, checkpoint, tmp_path, monkeypatch, sampled, buffer, margin):
    monkeypatch.setattr("optimum_gaudi.data.streams.survey.SAMPLED", sampled)
    (tmp_path / "tars").mkdir()
    write_webdataset(clips_of(speech / "librispeech-mp3"), tmp_path / "tars", 25)
    flags = {"max_graphs": 8, "per_device_train_batch_size": 8, "save_strategy": "no", "do_train": True}
    planned = finetune(checkpoint, speech / "librispeech-mp3", tmp_path / "planned", **flags)["train_padding"]
    flags |= {"max_steps": None, "num_train_epochs": 1, "shuffle_buffer_size": buffer}
    streamed = finetune(checkpoint, tmp_path / "tars", tmp_path / "streamed", **flags)["train_padding"]
    print(f"Padding: planned {planned:.1%}, streamed {streamed:.1%}")
    assert streamed <= planned + margin


def test_filter_drops_texts_that_are_swapped_or_halved(speech, tmp_path):
    clips, draw = clips_of(speech / "librispeech-mp3"), np.random.default_rng(0)
    spoiled = draw.choice(len(clips), len(clips) // 10, replace=False).tolist()
    texts = [clip.text for clip in clips]
    for number, index in enumerate(spoiled):
        words = texts[index].split()
        texts[index] = clips[spoiled[number - 2]].text if number % 2 else " ".join(words[: len(words) // 2])
    rows = ({"id": str(n), "audio_filepath": clip.audio, "text": texts[n]} for n, clip in enumerate(clips))
    (tmp_path / "all.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = "filter", tmp_path / "all.jsonl", "--model", REAL_MODEL, "--output", tmp_path / "kept.jsonl"
    assert main([*map(str, words), "--device", "cpu", "--dtype", "int8"]) == 0
    kept = {int(json.loads(line)["id"]) for line in (tmp_path / "kept.jsonl").read_text().splitlines()}
    print(f"Kept {len(kept & set(spoiled))} of the 40 spoiled, and {len(kept - set(spoiled))} of the 360 others")
    assert len(kept & set(spoiled)) <= 0.05 * 40 and len(kept - set(spoiled)) >= 0.95 * 360


def test_the_walk_through_from_unlabelled_recordings(speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recordings").mkdir(), (tmp_path / "gold").mkdir()
    clips = [clip for clip in clips_of(speech / "librispeech") if clip.duration < 6]
    for number in range(3):
        audio = [np.pad(each, (0, 8000)) for each in read_all(clip.audio for clip in clips[number::4])]
        soundfile.write(f"recordings/talk{number}.flac", np.concatenate(audio), 16_000)
    rows = ({"file_name": clip.audio, "text": clip.text} for clip in clips[3::4])
    (tmp_path / "gold/metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    guide = (ROOT / "docs/guides/pseudo-labels.md").read_text().replace("\\\n", " ")
    commands = [shlex.split(line)[1:] for line in re.findall(r"^optimum-gaudi .*", guide, re.MULTILINE)]
    assert [words[0] for words in commands] == ["transcribe", "align", "filter", "finetune"]
    commands[-1] += [
        "--max_steps=4",
        "--per_device_train_batch_size=2",
        "--shuffle_buffer_size=8",
        "--save_strategy=no",
    ]
    for words in commands:
        assert main(words) == 0
    results = json.loads((tmp_path / "model/all_results.json").read_text())
    print(results)
    assert results["train_hours_gold"] > 0 < results["train_hours_kept"] and results["eval_gold_wer"] < 0.5
    assert results["eval_split"] == "of held-out clips of gold, of held-out recordings of kept"
