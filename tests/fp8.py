"""Calibrated checkpoints, and E4M3 by arithmetic alone."""

import json

import torch

from optimum_gaudi.cli import main

LARGEST = {"gaudi2": 240, "gaudi3": 448}


def e4m3(tensor, scale, largest):
    values = (tensor.double() / scale).clamp(-largest, largest)
    step = 2.0 ** (torch.frexp(values).exponent.clamp(min=-5) - 4).double()
    return ((values / step).round() * step * scale).to(tensor.dtype)


def calibrated(model, corpus, output, *flags):
    assert main([str(word) for word in ("calibrate", corpus, "--model", model, "--output", output, *flags)]) == 0
    return output


def measurements_in(folder):
    return json.loads((folder / "fp8_measurements.json").read_text())


def all_in_fp8(folder):
    """Say that no layer does harm, as a random model's do."""
    found = measurements_in(folder)
    for layer in found["layers"].values():
        layer["harm"] = layer["error"] = dict.fromkeys(LARGEST, 0.0)
    (folder / "fp8_measurements.json").write_text(json.dumps(found))
    return folder


def quant_config(monkeypatch, folder, **settings):
    (folder / "quant.json").write_text(json.dumps({"dump_stats_path": str(folder / "stats/model")} | settings))
    monkeypatch.setenv("QUANT_CONFIG", str(folder / "quant.json"))


@torch.no_grad()
def logits_of(transcriber, inputs):
    """By the runner's own path, so under graphs or compiled where the plan says so."""
    runner = transcriber._pipeline.runner
    inputs = {name: tensor.to(transcriber.model.device) for name, tensor in inputs.items() if tensor is not None}
    if "input_features" in inputs:
        inputs["input_features"] = inputs["input_features"].to(transcriber.model.dtype)
    return runner.forward(runner.prepare(), inputs).logits.cpu().float()


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
