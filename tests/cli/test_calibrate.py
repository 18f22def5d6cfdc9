"""`calibrate`, `--dtype float8` and QUANT_CONFIG, as commands."""

import json
import shutil

import pytest

from optimum_gaudi import Transcriber, restore_transformers
from optimum_gaudi.backends import CpuBackend
from optimum_gaudi.cli import main
from optimum_gaudi.execution.preparation import heavy_layers

from ..fp8 import all_in_fp8, calibrated, logits_of, measurements_in, quant_config
from ..helpers import finetune_command, random_batch, read_all, stock_transcripts, weights, write_checkpoint
from ..whisper import write_whisper
from .test_mistakes import refused  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(CpuBackend, "has_native_bf16", lambda _: False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def folder(checkpoint, corpus, tmp_path):
    return calibrated(checkpoint, corpus, tmp_path / "fp8", "--clips=4")


@pytest.fixture
def printed(capsys):
    def printed(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("wav2vec2", "gaudi3"),
        ("whisper", "gaudi2"),
        pytest.param("wav2vec2", "gaudi2", marks=pytest.mark.slow),
        pytest.param("whisper", "gaudi3", marks=pytest.mark.slow),
    ],
)
def test_the_report_gives_the_rates_that_evaluate_finds(checkpoint, corpus, tmp_path, printed, caplog, kind, target):
    model = checkpoint if kind == "wav2vec2" else write_whisper(tmp_path / "model", init_std=0.2)
    output, flags = tmp_path / "new/fp8", ["--split=test", "--json"]
    report = json.loads(
        printed("calibrate", corpus, "--model", model, "--output", output, *flags, "--fp8_target", target)
    )
    caplog.set_level("INFO", "optimum_gaudi")
    narrow = printed("evaluate", corpus, "--model", output, "--dtype=float8", "--fp8_target", target, *flags)
    assert f"float8 for {report['fp8_share']:.0%} of the arithmetic, emulated for {target}" in caplog.text
    assert "is not fast" in caplog.text and report["fp8_share"] > 0
    plain = printed("evaluate", corpus, "--model", model, *flags)
    assert (report["wer"], report["unquantized_wer"]) == (json.loads(narrow)["wer"], json.loads(plain)["wer"])
    assert all(layer["error"] > 0 for layer in report["layers"]) and [output] == list(output.parent.iterdir())


def test_the_folder_is_a_plain_checkpoint_and_one_more_file(checkpoint, corpus, folder):
    restore_transformers()
    clips, saved = read_all(sorted(corpus.glob("*.wav"))[:3]), weights(folder)
    assert stock_transcripts(folder, clips) == stock_transcripts(checkpoint, clips)
    assert all(saved[name].equal(tensor) for name, tensor in weights(checkpoint).items())
    assert Transcriber.from_pretrained(folder)(clips) == stock_transcripts(checkpoint, clips)


def test_audio_without_text_will_do_and_a_bad_clip_is_left_out(checkpoint, corpus, tmp_path, printed):
    data = shutil.copytree(corpus, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv"))
    (data / "clip03.wav").write_text("no audio")
    (tmp_path / "empty").mkdir()
    text = printed("calibrate", data, "--model", checkpoint, "--output", tmp_path / "empty")
    assert "no transcripts" in text and "FP8 changes" in text and "layers.1.attention.sdpa" in text


def test_calibrate_overwrites_nothing_and_leaves_nothing_when_it_fails(checkpoint, corpus, folder, tmp_path, refused):
    refused(["calibrate", corpus, "--model", checkpoint, "--output", folder], "already exists")
    command = ["calibrate", corpus, "--output", tmp_path / "a/b", "--model"]
    refused([*command, corpus], "Cannot load the model")
    refused([*command, checkpoint, "--clips=0"], "--clips is 0")


def test_missing_stale_and_damaged_measurements(checkpoint, corpus, folder, tmp_path, refused):
    command, file = ["transcribe", corpus / "clip00.wav", "--dtype=float8", "--model"], folder / "fp8_measurements.json"
    refused([*command, checkpoint], "is not calibrated", "optimum-gaudi calibrate")
    shutil.copy(file, other := write_checkpoint(tmp_path / "other", initializer_range=0.21))
    refused([*command, other], "measured on other weights", "optimum-gaudi calibrate")
    whole = measurements_in(folder)
    layer = next(iter(whole["layers"].values()))
    for change in ({"maxima": [1]}, {"maxima": [-1, "a"]}, {"harm": {}}, {"share": 0}, {"kind": "Other"}):
        file.write_text(json.dumps(whole | {"layers": {"a": layer | change}}))
        refused([*command, folder], "Cannot read the measurements", "optimum-gaudi calibrate")
    for text in ("", "[]", "{}", json.dumps(whole)[:-9]):
        file.write_text(text)
        refused([*command, folder], "Cannot read the measurements")
    file.write_text(json.dumps(whole | {"format": 2}))
    refused([*command, folder], "newer release")


def test_flags_that_do_not_apply(checkpoint, corpus, tmp_path, refused, monkeypatch):
    training = finetune_command(checkpoint, corpus, tmp_path / "out")
    refused(["evaluate", corpus, "--model", checkpoint, "--fp8_target=gaudi3"], "Add --dtype float8")
    for flag in ("--dtype=int8", "--dtype=float8", "--fp8"):
        refused([*training, flag], "--bf16", "calibrate")
    quant_config(monkeypatch, tmp_path, mode="QUANTIZE")
    refused(training, "does not apply to training")
    refused(["benchmark", corpus], "does not apply to the benchmark")
    refused(["calibrate", corpus, "--model", checkpoint, "--output", tmp_path / "out"], "does not apply to calibrate")
    for dtype in ("int8", "float32"):
        refused(["evaluate", corpus, "--model", checkpoint, "--dtype", dtype], f"the dtype is {dtype}")
    quant_config(monkeypatch, tmp_path, mode="MEASURE")
    refused(["evaluate", corpus, "--model", checkpoint, "--model", checkpoint], "Give one --model")


def test_the_precision_is_part_of_a_jobs_identity(corpus, folder, tmp_path, printed, refused):
    def job(name, *flags):
        return ["transcribe", corpus / "clip00.wav", "--model", folder, "--output", tmp_path / name, *flags]

    for _ in range(2):
        printed(*job("a.txt", "--dtype=float8"))
        printed(*job("b.txt"))
        printed(*job("c.txt", "--dtype=int8"))
    refused(job("a.txt"), "another precision (float8 for gaudi2")
    refused(job("a.txt", "--dtype=float8", "--fp8_target=gaudi3"), "another precision")
    refused(job("b.txt", "--dtype=int8"), "another precision (floating point)")
    refused(job("c.txt"), "another precision (int8)")
    found = measurements_in(folder)
    for layer in found["layers"].values():
        layer["maxima"][0] *= 100
    (folder / "fp8_measurements.json").write_text(json.dumps(found))
    refused(job("a.txt", "--dtype=float8"), "another precision")


def test_quant_config_run_twice_equals_calibrate(checkpoint, corpus, tmp_path, monkeypatch, printed, refused):
    command, batch = ["transcribe", corpus, "--model", checkpoint], random_batch([9000]) | {"labels": None}
    folder, plain = calibrated(checkpoint, corpus, tmp_path / "fp8", "--split=all"), printed(*command)
    expected = logits_of(Transcriber.from_pretrained(folder, dtype="float8"), batch)
    narrow = printed("transcribe", corpus, "--model", folder, "--dtype=float8")
    quant_config(monkeypatch, tmp_path, mode="QUANTIZE")
    refused(command, "no measurements in", "MEASURE")
    quant_config(monkeypatch, tmp_path, mode="MEASURE", method="HOOKS", observer="maxabs")
    assert printed(*command) == plain
    assert [path.name for path in (tmp_path / "stats").iterdir()] == ["model_fp8_measurements.json"]
    quant_config(monkeypatch, tmp_path, mode="quantize", scale_method="MAXABS_HW", use_qdq="False")
    assert printed(*command) == narrow != plain
    assert logits_of(Transcriber.from_pretrained(checkpoint), batch).equal(expected)
    quant_config(monkeypatch, tmp_path, mode="QUANTIZE", scale_method="maxabs_pow2")
    assert not logits_of(Transcriber.from_pretrained(checkpoint), batch).equal(expected)
    refused([*command[:-1], write_checkpoint(tmp_path / "other", initializer_range=0.21)], "other weights", "MEASURE")


@pytest.mark.parametrize(
    ("lists", "linear", "attention"),
    [
        ({"allowlist": {"types": [], "names": []}, "blocklist": {}}, 12, 2),
        ({"allowlist": {"types": ["Linear"]}}, 12, 0),
        ({"blocklist": {"types": ["Linear", "Softmax"]}}, 0, 2),
        ({"allowlist": {"names": [r"layers\.0"]}, "blocklist": {"names": ["[qk]_proj", "lm_head"]}}, 4, 1),
    ],
)
def test_the_lists_choose_layers(folder, tmp_path, monkeypatch, lists, linear, attention):
    shutil.move(all_in_fp8(folder) / "fp8_measurements.json", tmp_path / "m_fp8_measurements.json")
    quant_config(monkeypatch, tmp_path, mode="QUANTIZE", dump_stats_path=str(tmp_path / "m"), **lists)
    model = Transcriber.from_pretrained(folder)._pipeline.runner.prepare()
    assert sum(hasattr(layer, "product") for _, layer in heavy_layers(model)) == linear
    assert sum(getattr(module, "attention_kernel", None) is not None for module in model.modules()) == attention


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "has no mode"),
        ({"mode": "SHAPE"}, 'mode to "SHAPE"'),
        ({"mode": "QUANTIZE", "scale_method": "unit_scale"}, 'scale_method to "unit_scale"'),
        ({"mode": "MEASURE", "fp8_config": "E5M2"}, "fp8_config"),
        ({"mode": "MEASURE", "dynamic_quantization": True}, "dynamic_quantization"),
        ({"mode": "MEASURE", "device_for_scales": "GAUDI2"}, "the setting device_for_scales"),
        ({"mode": "MEASURE", "blocklist": ["lm_head"]}, "blocklist has another form"),
        ({"mode": "MEASURE", "allowlist": {"names": "fc1"}}, "allowlist has another form"),
        ({"mode": "MEASURE", "blocklist": {"names": ["("]}}, "no regular expression"),
        ({"mode": "MEASURE", "dump_stats_path": 3}, "dump_stats_path is no path"),
        (None, "Cannot read"),
    ],
)
def test_other_settings_are_refused_by_name(checkpoint, corpus, tmp_path, monkeypatch, refused, settings, cause):
    quant_config(monkeypatch, tmp_path, **settings or {})
    if settings is None:
        (tmp_path / "quant.json").unlink()
    refused(["transcribe", corpus, "--model", checkpoint], "quant.json", cause)
