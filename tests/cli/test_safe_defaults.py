"""With default settings a run trains on the right clips and is scored on unseen ones, or is refused."""

import io
import json
import os
import shutil
import signal

import numpy as np
import pytest
import soundfile
from safetensors.torch import save_file

from optimum_gaudi import api
from optimum_gaudi.cli import main
from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.batching.loading import FILLER, SpeechDataset
from optimum_gaudi.errors import UsageError

from ..data.recordings import overwritten
from ..data.test_corpus import clips, wav, write
from ..helpers import finetune, finetune_command, history, tones, weights, write_checkpoint, write_corpus
from ..processes import run_processes
from ..whisper import write_whisper

CHOOSING = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 4}


def noise(seconds, seed):
    return np.random.default_rng(seed).integers(-9000, 9000, round(16_000 * seconds), np.int16)


def corpus_of(folder, text="ab", **splits):
    """For each split, the seconds of its clips. They are called train0, train1 and so on."""
    lengths = {f"{split}{n}": (split, each) for split, seconds in splits.items() for n, each in enumerate(seconds)}
    rows = "".join(f"{name}.wav,{text},{split}\n" for name, (split, _) in lengths.items())
    write(folder, {"metadata.csv": f"file_name,text,split\n{rows}"})
    for seed, (name, (_, seconds)) in enumerate(lengths.items()):
        soundfile.write(folder / f"{name}.wav", noise(seconds, seed), 16_000)
    return folder


def left_out(output):
    return {row["id"]: row["problem"] for row in map(json.loads, (output / "left_out.jsonl").read_text().splitlines())}


@pytest.fixture
def loaded(monkeypatch):
    """The id and the batch shape of each clip that goes to the model, in order."""
    seen, get = [], SpeechDataset.__getitem__

    def watched(dataset, slot):
        seen.extend([(dataset.clips[slot.clip].id, slot.shape)] if slot.clip != FILLER else [])
        return get(dataset, slot)

    monkeypatch.setattr(SpeechDataset, "__getitem__", watched)
    return seen


@pytest.fixture
def refusal(checkpoint, tmp_path, capsys):
    def refusal(data, *more, model=checkpoint, **flags):
        capsys.readouterr()
        assert main([*finetune_command(model, data, tmp_path / "refused", **flags), *map(str, more)]) == 2
        return capsys.readouterr().err.splitlines()[-1]

    return refusal


@pytest.mark.parametrize("flags", [{"load_best_model_at_end": True}, {"early_stopping_patience": 5}, {}], ids=str)
def test_no_test_clip_reaches_the_model_before_the_final_score(checkpoint, tmp_path, loaded, caplog, capsys, flags):
    data, out = corpus_of(tmp_path / "data", train=[0.5] * 8, dev=[0.4] * 3, test=[0.6] * 2), tmp_path / "out"
    results = finetune(checkpoint, data, out, **CHOOSING | flags)
    splits = [id.rstrip("0123456789") for id, _ in loaded]
    assert splits == 2 * (["train"] * 8 + ["dev"] * 3) + ["test"] * 2
    assert (results["eval_split"], results["validation_split"], results["eval_samples"]) == ("test", "dev", 2)
    assert [row["step"] for row in history(out) if "eval_wer" in row] == [2, 4]
    assert caplog.text.count("on the split dev: wer") == 2 and caplog.text.count("on the split test: wer") == 1
    card = (out / "README.md").read_text()
    assert "| Evaluation split | test |" in card and "picture are on the split dev" in card
    assert ("| Chosen on the split | dev |" in card) == bool(flags)
    capsys.readouterr()
    assert main(["evaluate", str(data), f"--model={out}", "--dtype=float32"]) == 0
    assert f"WER {results['eval_wer']:.2%}" in (text := capsys.readouterr().out) and "of the split test" in text


@pytest.mark.parametrize(
    "flags",
    [{"load_best_model_at_end": True}, {"save_strategy": "best"}, {"lr_scheduler_type": "reduce_lr_on_plateau"}],
    ids=str,
)
def test_a_run_is_steered_by_the_test_split_only_on_request(corpus, refusal, flags):
    assert "--eval_split_name test" in refusal(corpus, **CHOOSING | flags)


def test_a_split_is_not_trained_on_beside_others_and_then_scored(corpus, refusal):
    assert "test would be both trained and evaluated" in refusal(corpus, train_split_name="all", eval_split_name="test")


def test_clips_of_up_to_40_s_are_trained_on_in_batches_with_fewer_rows(checkpoint, tmp_path, loaded):
    data = corpus_of(tmp_path / "data", train=[39, 38, 21, 22, 3, 3, 2, 2])
    finetune(checkpoint, data, tmp_path / "out", max_steps=None, num_train_epochs=1, max_graphs=8)
    rows = {id: shape.rows for id, shape in loaded}
    assert len(loaded) == len(rows) == 8 and (rows["train0"], rows["train2"], rows["train7"]) == (2, 3, 4)
    assert all(shape.rows * shape.samples <= 4 * 20 * 16_000 for _, shape in loaded)


def test_a_default_limit_may_take_a_tenth_of_the_audio_and_no_more(checkpoint, tmp_path, refusal, caplog):
    data, flags = corpus_of(tmp_path / "data", train=[41, *[30] * 13]), {"preprocessing_only": True}
    assert main(finetune_command(checkpoint, data, tmp_path / "out", **flags)) == 0
    assert "(train0), 41.0 s in all" in caplog.text
    message = refusal(data, max_train_samples=5)
    assert "41.0 s of the 2.7 min of training audio" in message and "--max_duration_in_seconds" in message
    flags |= {"max_train_samples": 5, "max_duration_in_seconds": 40}
    assert main(finetune_command(checkpoint, data, tmp_path / "out", **flags)) == 0


def test_whisper_is_not_scored_on_the_short_half_of_a_test_split(tmp_path, refusal):
    data = corpus_of(tmp_path / "data", train=[0.5], test=[0.5, 1.5])
    assert "1.5 s of the 2.0 s of evaluation audio" in refusal(data, model=write_whisper(tmp_path / "whisper"))


def test_pretraining_does_not_drop_a_corpus_of_short_clips_unasked(checkpoint, tmp_path, capsys):
    data = corpus_of(tmp_path / "data", train=[0.9, 0.8, 1.2, 1.1])
    flags = finetune_command(checkpoint, data, tmp_path / "out", validation_split_percentage=0)[1:]
    assert main(["pretrain", *flags]) == 2
    assert "1.7 s of the 4.0 s" in capsys.readouterr().err


def retagged(source, target):
    with soundfile.SoundFile(target, "w", 16_000, 1, format=target.suffix[1:]) as file:
        file.title = "Another take"
        file.write(soundfile.read(source, dtype="int16")[0])


@pytest.mark.parametrize(
    ("make", "name"),
    [(shutil.copy, "a.wav"), (os.symlink, "a.wav"), (os.link, "a.wav"), (retagged, "a.wav"), (retagged, "a.flac")],
)
def test_a_copy_of_a_held_out_clip_is_not_trained_on(checkpoint, tmp_path, make, name):
    data = corpus_of(tmp_path / "data", train=[0.5] * 3, test=[0.5])
    make(data / "test0.wav", data / name)
    with (data / "metadata.csv").open("a") as manifest:
        manifest.write(f"{name},ab,train\n")
    assert main(finetune_command(checkpoint, data, tmp_path / "out", preprocessing_only=True)) == 0
    assert left_out(tmp_path / "out") == {"a": "also in the evaluation split"}


def test_a_copy_in_a_dataset_and_a_segment_that_overlaps_are_not_trained_on(checkpoint, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [
        {"audio": {"bytes": wav(noise(0.5, seed) / 32_768), "path": f"{seed}.wav"}, "text": "ab"} for seed in (0, 1)
    ]
    data = {"train": datasets.Dataset.from_list(rows), "test": datasets.Dataset.from_list(rows[1:])}
    api.finetune(checkpoint, data, tmp_path / "first", preprocessing_only=True)
    assert list(left_out(tmp_path / "first")) == ["1"]

    spans = {"before": (0, 1.1, "train"), "inside": (1.2, 2.1, "train"), "held": (1, 2, "test")}
    lines = "".join(f"a.wav,ab,{id},{start},{end},{split}\n" for id, (start, end, split) in spans.items())
    data = write(
        tmp_path / "data",
        {"a.wav": wav(noise(3, 0) / 32_768), "metadata.csv": f"path,text,id,start,end,split\n{lines}"},
    )
    api.finetune(checkpoint, data, tmp_path / "second", preprocessing_only=True)
    assert list(left_out(tmp_path / "second")) == ["inside"]


def calls(folder, **columns):
    """Stereo files whose left channel is 0.25 and whose right is 0.5."""
    tables = {
        f"{split}.csv": "path,text,channel\n" + "".join(f"{split}.wav,x,{each}\n" for each in cells)
        for split, cells in columns.items()
    }
    return write(folder, tables | {f"{split}.wav": wav(np.tile([0.25, 0.5], (800, 1))) for split in columns})


@pytest.mark.parametrize(("train", "level"), [("12", 0.25), ("01", 0.5)])
def test_a_channel_number_has_one_meaning_in_a_corpus(tmp_path, train, level):
    (clip,) = clips(calls(tmp_path, train=train, test="1"), "test")
    assert set(load(clip, 16_000)) == {level}
    assert [load(clip, 16_000)[0] for clip in clips(tmp_path, "train")] == [0.25, 0.5]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [({"train": "1", "test": "1"}, "may count from 0 or from 1"), ({"train": "12", "test": "01"}, "from 0 in .*test")],
)
def test_channel_numbers_whose_meaning_is_open_are_refused(tmp_path, columns, cause):
    with pytest.raises(UsageError, match=cause):
        clips(calls(tmp_path, **columns), "test")
    assert load(clips(tmp_path, "test", channel=0)[0], 16_000)[0] == 0.25


def test_a_flag_that_takes_one_value_is_refused_with_two(checkpoint, corpus, tmp_path, refusal, capsys):
    assert "--output_dir is given twice" in refusal(corpus, "--output-dir", tmp_path)
    assert "Put all its values after one" in refusal(corpus, "--chars_to_ignore", "a", "--chars_to_ignore", "b")
    assert "secret" not in refusal(corpus, "--token=secret", "--token=dummy")
    words = ["transcribe", str(corpus / "clip00.wav"), f"--model={checkpoint}"]
    for more in ([f"--model={tmp_path}"], ["--format=srt", "--format=txt"]):
        assert main(words + more) == 2 and "is given twice" in capsys.readouterr().err
    assert main([*words, f"--model={checkpoint}", "--format=txt", "--format", "txt"]) == 0


def calibrate_until_killed(words):
    from optimum_gaudi.tools import calibrate

    calibrate._texts = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    main(words)


def transcribe_until_killed(words):
    os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    main(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("killed", "flags", "left"),
    [
        (calibrate_until_killed, ["calibrate", "--clips=2", "--output={}/fp8"], ["fp8"]),
        (transcribe_until_killed, ["transcribe", "--split=test", "--output={}/a.txt"], [".a.txt.journal", "a.txt"]),
    ],
    ids=["calibrate", "transcribe"],
)
def test_a_killed_run_leaves_nothing_behind_its_rerun(checkpoint, corpus, tmp_path, killed, flags, left):
    words = [*(flag.format(tmp_path) for flag in flags), str(corpus), f"--model={checkpoint}", "--device=cpu"]
    assert run_processes(killed, words) == [-signal.SIGKILL] and len(os.listdir(tmp_path)) > 1
    assert main(words) == 0 and sorted(os.listdir(tmp_path)) == left


@pytest.mark.parametrize("late", [1, 3])
def test_segments_beyond_their_files_are_left_out_or_refused(checkpoint, tmp_path, refusal, late):
    rows = "".join(f"{n}.wav,ab,{70 if n < late else 1},{70.5 if n < late else 1.5}\n" for n in range(4))
    data = write(
        tmp_path / "data", {f"{n}.wav": wav() for n in range(4)} | {"metadata.csv": f"path,text,start,end\n{rows}"}
    )
    if late == 3:
        assert "3 of 4 clips cannot be read. 0 reaches 70.5 s" in refusal(data)
    else:
        assert main(finetune_command(checkpoint, data, tmp_path / "out", preprocessing_only=True)) == 0
        assert left_out(tmp_path / "out") == {"0": "unreadable"}
        assert [len(load(clip, 16_000)) for clip in clips(data)[1:]] == [8000] * 3


def test_the_unknown_token_is_not_taught(checkpoint, tmp_path, refusal):
    data = write_corpus(tmp_path / "data", ["ab 7", *["abcd dcba ab"] * 12], test_clips=0)
    assert main(finetune_command(checkpoint, data, tmp_path / "out", preprocessing_only=True)) == 0
    assert left_out(tmp_path / "out") == {"clip00": "with characters outside the vocabulary"}
    data = write_corpus(tmp_path / "other", [f"{'abcd ' * 30}7", "abcd " * 30], test_clips=0)
    assert "--vocabulary build" in refusal(data)


@pytest.mark.parametrize(("seconds", "least"), [(0.5, 0), (3, 2)])
def test_single_words_are_not_drowned_in_masks(checkpoint, tmp_path, seconds, least):
    finetune(checkpoint, corpus_of(tmp_path / "data", train=[seconds] * 2), tmp_path / "out", max_steps=1)
    assert json.loads((tmp_path / "out/config.json").read_text())["mask_time_min_masks"] == least


def test_a_clip_that_has_lost_audio_is_neither_trained_on_nor_scored(checkpoint, tmp_path):
    data = corpus_of(tmp_path / "data", train=[3] * 3, test=[3] * 2)
    soundfile.write(file := io.BytesIO(), noise(3, 9), 16_000, format="FLAC")
    (data / "train0.wav").write_bytes(overwritten(file.getvalue(), 30_000, 20_000, b"\0"))
    (data / "test0.wav").write_bytes(wav(np.full(48_000, np.nan)))
    results = finetune(checkpoint, data, tmp_path / "out", max_steps=1)
    assert sorted(left_out(tmp_path / "out")) == ["test0", "train0"]
    (data / "metadata.csv").write_text("file_name,text\ntest1.wav,ab\n")
    alone = finetune(tmp_path / "out", data, tmp_path / "again", do_eval=True)
    for name in ("eval_samples", "eval_cer", "eval_loss"):
        assert results[name] == pytest.approx(alone[name], rel=1e-4)


def test_weights_that_a_checkpoint_lacks_do_not_start_from_noise(corpus, tmp_path, refusal):
    model = write_checkpoint(tmp_path / "model")
    kept = {name: each.clone() for name, each in weights(model).items() if ".layers.1." not in name}
    save_file(kept, model / "model.safetensors", {"format": "pt"})
    assert "lacks the weights wav2vec2.encoder.layers.1." in refusal(corpus, model=model)


def test_rows_in_a_language_that_whisper_lacks_are_not_trained_as_another(tmp_path, refusal):
    files = {"a.wav": wav(tones("ab")), "b.wav": wav(tones("cd"))}
    data = write(tmp_path / "data", files | {"metadata.csv": "path,text,language\na.wav,a,de\nb.wav,b,tlh\n"})
    assert "several languages" in refusal(data, model=write_whisper(tmp_path / "whisper"))


def test_transcripts_under_a_journal_without_digests_are_not_taken_for_corrected_ones(tmp_path):
    journal = '{"format": 1, "settings": {}}\n{"name": "a", "source": "[]", "version": []}\n'
    write(tmp_path, {"a.wav": wav(), "a.txt": "ours", "b.wav": wav(), "b.txt": "theirs", ".txt.journal": journal})
    assert [clip.text for clip in clips(tmp_path)] == [None, "theirs"]
