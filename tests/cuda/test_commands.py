import shutil

import pytest
import torch

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments, Transcriber
from optimum_gaudi.cli import main

from ..cli.test_other_recipes import classify, pretrain
from ..cli.test_whisper import stock_texts
from ..family import BY_ID
from ..helpers import (
    RANDOMNESS,
    assert_close,
    examples,
    finetune,
    finetune_command,
    logged_losses,
    pad_examples,
    read_all,
    stock_model,
    stock_transcripts,
    tones,
    weights,
    write_checkpoint,
)
from ..whisper import write_whisper

with_and_without_graphs = pytest.mark.parametrize("cuda_graphs", [False, True])


@with_and_without_graphs
def test_transcripts_equal_stocks(checkpoint, corpus, tmp_path, cuda_graphs, replays):
    clips = [clip[:16_000] for clip in read_all(sorted(corpus.glob("*.wav")))]  # The tiny Whisper's window.
    for model, oracle in ((checkpoint, stock_transcripts), (write_whisper(tmp_path), stock_texts)):
        replays.clear()
        options = {"temperature": 0} if oracle is stock_texts else {}
        transcribe = Transcriber.from_pretrained(model, dtype="float32", cuda_graphs=cuda_graphs, **options)
        with torch.inference_mode():
            assert transcribe(clips[:9]) == oracle(model, clips[:9])
        assert transcribe(clips[9:]) == oracle(model, clips[9:])
        assert transcribe.model.device.type == "cuda" and bool(replays) == cuda_graphs


@with_and_without_graphs
def test_long_audio_gives_the_cpus_text(checkpoint, cuda_graphs):
    audio, options = tones("abcd dcba " * 9), {"dtype": "float32", "window_seconds": 2}
    on_gpu = Transcriber.from_pretrained(checkpoint, cuda_graphs=cuda_graphs, **options)
    assert on_gpu(audio) == Transcriber.from_pretrained(checkpoint, device="cpu", **options)(audio)


@with_and_without_graphs
@pytest.mark.parametrize("recipe", ["ctc", "lora", "whisper", "classifier"])
def test_training_and_evaluation_give_the_cpus_losses(checkpoint, corpus, tmp_path, recipe, cuda_graphs, replays):
    flags = {"max_steps": 8, "logging_steps": 1, "learning_rate": 1e-3, "gradient_accumulation_steps": 2}
    flags |= {"eval_strategy": "steps", "eval_steps": 4, "per_device_train_batch_size": 3}
    flags |= {"ctc": {"mask_time_prob": 0}, "lora": {"mask_time_prob": 0, "lora_rank": 2}}.get(recipe, {})
    flags |= {"language": "en"} if recipe == "whisper" else {}
    run = classify if recipe == "classifier" else finetune
    model = write_whisper(tmp_path / "model") if recipe == "whisper" else checkpoint
    cpu = run(model, corpus, tmp_path / "cpu", device="cpu", **flags)
    gpu = run(model, corpus, tmp_path / "gpu", device="cuda", cuda_graphs=cuda_graphs, **flags)
    assert logged_losses(tmp_path / "gpu") == pytest.approx(logged_losses(tmp_path / "cpu"), rel=1e-3)
    assert gpu["eval_loss"] == pytest.approx(cpu["eval_loss"], rel=1e-3)
    assert len(logged_losses(tmp_path / "gpu")) == 8 and bool(replays) == cuda_graphs


@with_and_without_graphs
@pytest.mark.parametrize("recipe", [finetune, pretrain])
def test_a_resumed_run_draws_the_same_random_numbers(corpus, tmp_path, recipe, cuda_graphs):
    model, out = write_checkpoint(tmp_path / "model"), tmp_path / "out"
    flags = {"max_steps": 6, "save_steps": 3, "optim": "sgd", "learning_rate": 1e-2, "cuda_graphs": cuda_graphs}
    if recipe is pretrain:
        BY_ID["Wav2Vec2ForPreTraining"].pair()[0].save_pretrained(model)
    else:
        flags |= RANDOMNESS
    recipe(model, corpus, out, device="cuda", **flags)
    unbroken = weights(shutil.copytree(out, tmp_path / "copy"))
    recipe(model, corpus, out, device="cuda", resume_from_checkpoint=out / "checkpoint-3", **flags)
    assert_close(weights(out), unbroken, 1e-5)  # Some of CUDA's backward kernels add in any order.


def test_padding_a_callers_batches_changes_neither_losses_nor_predictions(tmp_path, replays):
    dataset, results = examples([3000, 5000, 4100, 900, 2000]), []
    options = {"optim": "sgd", "learning_rate": 0.02, "bf16": False, "report_to": "none", "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 2}
    for model, device in zip((stock_model(), stock_model()), ("use_cpu", "cuda_graphs"), strict=True):
        args = GaudiTrainingArguments(str(tmp_path), **options, **{device: True})
        trainer = GaudiTrainer(model, None, args, pad_examples, dataset)
        results.append((trainer.train().training_loss, trainer.predict(dataset).predictions))
    assert_close(*results, 1e-3)
    assert replays


@pytest.mark.parametrize("flag", ["fp16", "torch_compile", "gradient_checkpointing"])
def test_what_a_graph_cannot_hold_is_refused(checkpoint, corpus, tmp_path, flag, capsys):
    assert main(finetune_command(checkpoint, corpus, tmp_path, cuda_graphs=True, **{flag: True})) == 2
    assert "--cuda_graphs cannot be used" in capsys.readouterr().err


def error_of_a_convolution():
    """Against float64: about 1e-7 in fp32, and 3e-4 in TF32."""
    signal, weight = torch.randn(8, 256, 2000, device="cuda"), torch.randn(256, 256, 3, device="cuda")
    exact = torch.conv1d(signal.double(), weight.double())
    return ((torch.conv1d(signal, weight) - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("use", ["inference", "training", "compiled training"])
def test_float32_is_not_tf32(checkpoint, tmp_path, monkeypatch, use):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # torch's default.
    assert error_of_a_convolution() > 1e-4
    if use == "inference":
        Transcriber.from_pretrained(checkpoint, dtype="float32")
    else:
        GaudiTrainingArguments(str(tmp_path), bf16=False, torch_compile=use != "training")
    matrix = torch.randn(1024, 1024, device="cuda")
    assert error_of_a_convolution() < 1e-5 and torch.dist(matrix @ matrix, matrix.double() @ matrix.double()) < 0.1


def test_doctor_passes_with_torchs_default_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert main(["doctor", "--device", "cuda"]) == 0
