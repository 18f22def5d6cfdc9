"""`finetune`, `transcribe` and `evaluate` on real speech, with every default of the card."""

import json
import logging

import pytest
from simulated_gaudi.card import card, watch

from optimum_gaudi.cli import main
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions

from ...data.test_augmentation import write_surroundings
from ...helpers import REAL_MODEL, finetune_command


def graphs():
    return card.events["capture"] + card.events["dynamo_graph"]


@pytest.fixture
def run(capsys):
    """A command's output, once it is clear that the command stayed on the card and captured only in its warm-up."""
    marks = []

    def note_warm_up(record):
        if record.getMessage().startswith("Warmed up"):
            marks.append(graphs())
        return True

    def run(*words):
        before = graphs()
        with watch() as seen:
            assert main([str(word) for word in words]) == 0
        assert before < marks[-1] == graphs()
        assert (seen["fallback"], seen["uncaptured"]) == (0, 0)
        return capsys.readouterr().out

    logging.getLogger("optimum_gaudi").addFilter(note_warm_up)
    yield run
    logging.getLogger("optimum_gaudi").removeFilter(note_warm_up)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.long)], ids=["tiny", "published"])
def test_the_main_job(speech, checkpoint, tmp_path, run, real):
    clips = sorted(Corpus.open(speech / "librispeech", ReadOptions()).select(), key=lambda clip: clip.duration)[:8]
    rows = [
        {"audio": clip.audio, "text": clip.text, "split": "test" if index % 2 else "train"}
        for index, clip in enumerate(clips)
    ]
    manifest, model = tmp_path / "corpus.jsonl", tmp_path / "model"
    manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
    sizes = {"max_graphs": 1, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "learning_rate": 1e-5}
    trained = json.loads(run(*finetune_command(REAL_MODEL if real else checkpoint, manifest, model, **sizes)))
    lines = run("transcribe", manifest, "--split=test", "--model", model).splitlines()
    scored = json.loads(run("evaluate", manifest, "--model", model, "--json"))
    assert (trained["eval_samples"], len(lines), scored["clips"], trained["nonfinite_steps"]) == (4, 4, 4, 0)
    assert not real or max(trained["eval_wer"], scored["wer"]) < 0.2


def test_augmentation_captures_no_more_graphs(run, checkpoint, corpus, tmp_path):
    surroundings, counts = write_surroundings(tmp_path), []
    speeds = surroundings.pop("speed_factors")
    for flags, more in (({}, []), (surroundings, ["--speed_factors", *speeds])):
        before = graphs()
        run(
            *finetune_command(checkpoint, corpus, tmp_path / str(len(more)), max_steps=12, **flags), "--do_train", *more
        )
        counts.append(graphs() - before)
    assert counts[1] == counts[0]
