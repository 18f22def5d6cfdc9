"""A user's mistake gives one line and a non-zero status, and changes no file."""

import os
import shutil
import subprocess
import sys

import pytest

from optimum_gaudi.backends import card_is_present
from optimum_gaudi.cli import main
from optimum_gaudi.cli.parser import overridden

from ..helpers import finetune, finetune_command, write_checkpoint, write_corpus

every_command = pytest.mark.parametrize("name", ["finetune", "transcribe", "evaluate"])


@pytest.fixture
def data(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "data")


@pytest.fixture
def refused(tmp_path, capsys):
    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def refused(command, *fragments):
        before = snapshot()
        capsys.readouterr()
        assert main([str(word) for word in command]) == 2
        printed = capsys.readouterr()
        assert printed.out == ""
        (line,) = [line for line in printed.err.splitlines() if line and "Loading weights" not in line]
        assert line.startswith("optimum-gaudi: error: ")
        assert all(str(fragment) in line for fragment in fragments), line
        assert snapshot() == before

    return refused


@pytest.fixture
def command(checkpoint, data, tmp_path):
    def command(name, *flags, model=checkpoint):
        if name == "finetune":
            return [*finetune_command(model, data, tmp_path / "out"), *flags]
        return [name, data, "--model", model, *flags]

    return command


@every_command
def test_audio_that_has_moved(refused, command, data, name):
    for path in data.glob("*.wav"):
        path.unlink()
    refused(command(name), "clips cannot be read", ".wav does not exist", "--audio_root")


@every_command
def test_audio_that_is_none(refused, command, data, name):
    for path in data.glob("*.wav"):
        path.write_text("not audio")
    refused(command(name), "Cannot decode", ".wav", "Convert it")


def test_one_missing_or_undecodable_file(refused, checkpoint, data):
    refused(["transcribe", data / "gone.wav", "--model", checkpoint], "gone.wav does not exist")
    (data / "clip17.wav").write_text("not audio")
    refused(["transcribe", data / "clip17.wav", "--model", checkpoint], "Cannot decode", "clip17.wav")


@every_command
def test_an_empty_corpus(refused, command, data, name):
    (data / "metadata.csv").write_text("file_name,text\n")
    refused(command(name), "is empty")
    for path in data.iterdir():
        path.unlink()
    refused(command(name), "holds no audio" if name == "transcribe" else "No corpus in")
    data.rmdir()
    refused(command(name), "does not exist")


@every_command
def test_a_wrong_column_name(refused, command, name):
    flag = "--audio_column_name" if name == "transcribe" else "--text_column_name"
    refused(command(name, flag, "words"), "no column 'words'", "filename, text, split", flag)


@every_command
def test_a_folder_that_is_no_model(refused, command, data, name):
    refused(command(name, model=data), "Cannot load the model", data)


def test_a_model_without_a_port_or_with_broken_weights(refused, command, tmp_path):
    model = write_checkpoint(tmp_path / "model")
    (model / "model.safetensors").write_text("cut short")
    refused(command("transcribe", model=model), "Cannot load the weights")
    (model / "config.json").write_text('{"model_type": "bert"}')
    refused(command("transcribe", model=model), "a bert model", "wav2vec2")


@pytest.mark.slow
def test_an_unknown_model_in_a_real_process(command):
    words = [sys.executable, "-m", "optimum_gaudi", *command("finetune", model="nobody/no-such-model")]
    result = subprocess.run(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert "Cannot load the model nobody/no-such-model" in line


@every_command
@pytest.mark.skipif(card_is_present(), reason="needs a machine without a Gaudi card")
def test_asking_for_a_card_that_is_not_there(refused, command, name):
    refused(command(name, "--device", "hpu"), "No Gaudi card", "drop --device hpu")


@every_command
def test_an_unknown_flag_or_split(refused, command, name):
    refused(command(name, "--batchsize", "2"), "unrecognized arguments: --batchsize")
    refused(command(name, "--eval_split_name" if name == "finetune" else "--split", "dev"), "no split 'dev'")


def test_an_output_folder_that_holds_a_run(refused, command, checkpoint, data, tmp_path):
    finetune(checkpoint, data, tmp_path / "out")
    refused(command("finetune"), "already holds a run", "--overwrite_output_dir")
    refused(command("finetune", "--resume_from_checkpoint", data), "not a whole training checkpoint")
    # Permission to overwrite is no licence to lose the old run to a typo.
    refused(command("finetune", "--overwrite_output_dir", "--text_column_name", "words"), "no column")


def test_an_output_that_exists_or_cannot_be_a_folder(refused, command, data):
    (data / "clip03.txt").write_text("mine")
    refused(command("transcribe", "--output", data), "clip03.txt already exists", "--overwrite")
    refused(command("transcribe", "--output", data / "clip00.wav" / "x"), "not a folder")
    refused(overridden(command("finetune"), ["--output_dir", str(data / "clip00.wav")]), "not a folder")


def test_text_that_the_vocabulary_cannot_spell(refused, command, data):
    write_corpus(data, ["да нет", "ab"], test_clips=0)
    refused(command("finetune"), "'Д' (1)", "--vocabulary build")


def test_a_blank_on_which_config_and_tokenizer_disagree(refused, command, tmp_path):
    refused(command("finetune", model=write_checkpoint(tmp_path / "model", pad_token_id=1)), "CTC blank at 1")


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        (["--max_duration_in_seconds", "0.01"], "No clip is left"),
        (["--layerdrop", "5"], "from 0 to 1"),
        (["--load_best_model_at_end"], "strategy"),
    ],
)
def test_values_that_cannot_work(refused, command, flags, fragment):
    refused(command("finetune", *flags), fragment)


def test_cuda_graphs_are_refused_on_a_cpu(checkpoint, corpus, tmp_path, capsys):
    transcribe = ["transcribe", str(corpus), f"--model={checkpoint}", "--device=cpu", "--cuda_graphs"]
    for command, cause in (
        (finetune_command(checkpoint, corpus, tmp_path, device="cpu", cuda_graphs=True), "needs a CUDA device"),
        (transcribe, "needs a CUDA device"),
        ([*transcribe, "--no_graphs"], "contradict"),
    ):
        assert main(command) == 2
        assert cause in capsys.readouterr().err
