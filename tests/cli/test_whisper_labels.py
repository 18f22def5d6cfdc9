"""What fine-tuning teaches Whisper about letter case and timestamps."""

import json

import pytest
from transformers import AutoTokenizer

from optimum_gaudi.cli import main

from ..helpers import finetune_command
from ..whisper import END, FIRST_TIMESTAMP, IDS
from .test_text import corpus_of, labels, whisper  # noqa: F401

TEXTS = [f"Ab {number}." for number in range(40)]


@pytest.fixture
def train(whisper, labels, tmp_path):  # noqa: F811
    """Returns the texts of the training labels, and which of those are timed."""

    def run(texts, *flags, command="finetune", steps=1):
        if not (data := tmp_path / "data").exists():
            corpus_of(data, *((text, "en", "train") for text in texts), seconds=0.6)
        labels.clear()
        words = finetune_command(whisper, data, tmp_path / "out", device="cpu", max_steps=steps, save_steps=1)
        if status := main([command, *words[words.index("finetune") + 1 :], *flags]):
            return status
        timed = [IDS["notimestamps"] not in label for label in labels]
        for label in (label for label, is_timed in zip(labels, timed, strict=True) if is_timed):
            assert label[:3] + label[-2:] == [IDS["en"], IDS["transcribe"], FIRST_TIMESTAMP, FIRST_TIMESTAMP + 30, END]
        decode = AutoTokenizer.from_pretrained(whisper).decode
        return [decode([token for token in label if token < END]) for label in labels], timed

    return run


def test_a_new_run_keeps_mixed_case_and_times_half_of_the_clips(train):
    texts, timed = train(TEXTS)
    assert texts == TEXTS and 14 <= sum(timed) <= 26


def test_a_corpus_in_capitals_is_lower_cased_unless_a_flag_says_otherwise(train):
    assert train(["AB C", "D"], "--timestamp_share=1") == (["ab c", "d"], [True, True])
    assert train([], "--do_lower_case=False", "--timestamp_share=0", "--overwrite_output_dir") == (
        ["AB C", "D"],
        [False, False],
    )
    assert train([], "--timestamp_share=1.5", "--overwrite_output_dir") == 2


def test_optimum_habanas_script_keeps_its_defaults_and_so_does_a_run_from_before_the_choice(train, tmp_path, capsys):
    expected = [text.lower() for text in TEXTS], [False] * 40
    assert train(TEXTS, command="finetune-seq2seq") == expected
    record = json.loads((path := tmp_path / "out/checkpoint-1/gaudi_checkpoint.json").read_text())
    del record["flags"]["--do_lower_case"], record["flags"]["--timestamp_share"]
    path.write_text(json.dumps(record))
    assert train(TEXTS, "--resume_from_checkpoint", "--timestamp_share=0.5", steps=2) == 2
    assert "--timestamp_share was 0.0, not 0.5" in capsys.readouterr().err
    assert train(TEXTS, "--resume_from_checkpoint", steps=2) == expected
    assert train(TEXTS, "--resume_from_checkpoint", steps=3) == expected
