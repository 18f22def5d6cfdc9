"""The report's contents. Its timings are asserted nowhere."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from optimum_gaudi.backends import CpuBackend
from optimum_gaudi.cli import main
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.jobs.outputs import Lines
from optimum_gaudi.tools.benchmark import rounds, stand_in, transcription, whisper
from optimum_gaudi.tools.benchmark.runtimes import Runtime, _fastest_int8
from optimum_gaudi.tools.benchmark.work import forward_flops
from optimum_gaudi.tools.benchmark.workload import BenchmarkOptions, Workload

from ..helpers import stock_model
from ..whisper import write_whisper


def test_the_count_of_arithmetic_is_torchs():
    model = stock_model(attn_implementation="eager", num_conv_pos_embeddings=7)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 12_345))
    assert sum(forward_flops(model.config, 12_345)) == counter.get_total_flops()


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_contender_gets_the_same_clips_and_the_report_is_saved(
    checkpoint, corpus, tmp_path, capsys, monkeypatch, processes
):
    monkeypatch.setattr(rounds, "matmul_peak", lambda *_: 1e9)
    monkeypatch.setattr(CpuBackend, "has_one_process", not processes)
    monkeypatch.setattr(CpuBackend, "has_native_bf16", lambda _: True)
    monkeypatch.setattr(transcription, "find_spec", lambda _: None)
    command = [
        "benchmark",
        str(corpus),
        f"--model={checkpoint}",
        "--clips=3",
        "--steps=2",
        "--rounds=2",
        "--batch_size=1",
        "--device=cpu",
    ]
    command += ["--contenders", "optimum_gaudi fp32", "stock fp32", "ONNX", "OpenVINO"] * processes
    assert main([*command, "--json", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    rows = {row["name"]: row for phase in ("transcription", "training") for row in report[phase]["contenders"]}
    assert len(rows) == (2 if processes else 9) and set(report["absent"]) == set(transcription.RUNTIMES) & set(
        transcription.CONTENDERS
    )
    assert all(len(row["rounds"]) == 2 and row["peak_memory_mb"] > 0 for row in rows.values())
    assert rows["optimum_gaudi fp32"]["wer"] == rows["stock fp32"]["wer"] > 0
    assert "Without OpenVINO bf16: it is not installed" in capsys.readouterr().out
    assert main([*command, "--json", str(tmp_path / "report.json")]) == 2


@pytest.mark.parametrize("asked", [[], ["--contenders", "optimum_gaudi bf16"]])
def test_emulated_bf16_runs_only_when_asked_for(checkpoint, corpus, capsys, monkeypatch, asked):
    monkeypatch.setattr(rounds, "matmul_peak", lambda *_: 1e9)
    monkeypatch.setattr(CpuBackend, "has_one_process", True)
    monkeypatch.setattr(CpuBackend, "has_native_bf16", lambda _: False)
    monkeypatch.setattr(transcription, "find_spec", lambda _: None)
    sizes = ["--clips=1", "--rounds=1", "--only=transcription", "--device=cpu"]
    assert main(["benchmark", str(corpus), f"--model={checkpoint}", *sizes, *asked, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    names = [row["name"] for row in report["transcription"]["contenders"]]
    assert names == (["optimum_gaudi bf16"] if asked else ["optimum_gaudi int8", "optimum_gaudi fp32", "stock fp32"])
    assert asked or "only emulates bf16" in report["absent"]["stock bf16"]


def test_a_peer_gets_its_fastest_int8_setting_that_keeps_the_wer(checkpoint, tmp_path):
    class Faulty(Runtime):
        suffix, int8_exceptions = ".txt", ((), ("3 convolutions",), ("3 convolutions", "output_dense"), ())

        def quantize(self, workload, exceptions, file):
            file.write_text(str([50, 5, 4][len(exceptions)]))

        def _open(self, file, precision):
            self.errors = 3 if precision == "fp32" else int(file.read_text())

        def run(self):
            errors = self.errors * (self._clips == tested)  # Every setting is right on the clips that it was made on.
            return ["b " * errors + "a " * (100 - errors)]

    timed, tested = ([Utterance(name, f"{name}.wav", text="a " * 100)] for name in ("timed", "tested"))
    workload = Workload(BenchmarkOptions(str(checkpoint), "cpu", 1, 1, 1, 1), timed, tmp_path, tested)
    file, remark = _fastest_int8(Faulty, workload)
    assert (file.read_text(), remark) == ("4", "all but 3 convolutions and output_dense, after WERs of 50.0%, 5.0%")
    Faulty.int8_exceptions = Faulty.int8_exceptions[:2]
    with pytest.raises(ArithmeticError, match="no setting kept its WER"):
        _fastest_int8(Faulty, workload)


def test_whisper_is_measured_on_clips_and_on_one_long_recording(corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(rounds, "matmul_peak", lambda *_: 1e9)
    monkeypatch.setattr(CpuBackend, "has_one_process", True)
    monkeypatch.setattr(transcription, "find_spec", lambda _: None)
    model = write_whisper(tmp_path / "model", untimed=False, max_target_positions=12)
    command = [
        "benchmark",
        str(corpus),
        f"--model={model}",
        "--clips=2",
        "--rounds=1",
        "--minutes=0.02",
        "--device=cpu",
    ]
    assert main([*command, "--language=en", "--contenders", "fp32", "batched", f"--json={tmp_path / 'r.json'}"]) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["transcription"]["clips"], report["recording"]["clips"], "training" in report) == (2, 1, False)
    assert [row["name"] for row in report["recording"]["contenders"]] == ["optimum_gaudi fp32", "stock fp32"]
    assert 1.2 <= report["recording"]["audio_seconds"] < 2.5
    assert "Without faster-whisper int8, batched: it is not installed" in capsys.readouterr().out
    assert main([*command, "--only=training"]) == 2


def test_the_recordings_length_outlasts_its_file(corpus, tmp_path):
    clips = Corpus.open(corpus, ReadOptions()).select()
    recording = whisper.joined(clips, 10, tmp_path / "all.wav")
    (tmp_path / "all.wav").unlink()
    assert recording.duration == pytest.approx(sum(clip.duration for clip in clips))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ctc", "whisper"])
def test_feeding_runs_whole_jobs_on_a_stand_in(kind, checkpoint, corpus, tmp_path, capsys, monkeypatch):
    model, written, write = write_whisper(tmp_path / "m") if kind == "whisper" else checkpoint, [], Lines.write
    monkeypatch.setattr(Lines, "write", lambda lines, items: written.extend(items) or write(lines, items))
    monkeypatch.setattr(stand_in, "_TEXT", " ab cd dab")
    command = ["benchmark", str(corpus), f"--model={model}", "--only=feeding", "--rounds=1", "--workers=1"]
    assert main([*command, "--hours=0.005", "--minutes=0.1", "--speed=900", f"--json={tmp_path / 'r.json'}"]) == 0
    table = json.loads((tmp_path / "r.json").read_text())["feeding"]
    assert len(table["runs"]) == 5 and list(table["stages"]) == ["header", "decoding", "cutting and features", "words"]
    assert all(row["paced_speed"] == 900 and -1e-6 < row["idle_share"] < 1 for row in table["runs"])
    rows = [json.loads(line) for _, (_, line) in written]
    assert sum(row["duration"] for row in rows) == pytest.approx(2 * sum(x["audio_seconds"] for x in table["runs"][:4]))
    assert all(row["text"] for row in rows) and "cores for 900" in capsys.readouterr().out
    assert main([*command, "--hours=0"]) == 2


def test_the_stand_in_is_idle_only_when_it_has_nothing(monkeypatch):
    times, device = iter([10.0, 10.5, 15.0]), stand_in.StandIn()
    monkeypatch.setattr(stand_in, "time", SimpleNamespace(perf_counter=times.__next__))
    device.start(0.01)
    for samples in (100, 200, 300):
        device.launch(samples)
    assert device.free_at == 18 and device.idle_share == 0.25
