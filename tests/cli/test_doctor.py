import json

import torch

from optimum_gaudi.backends.kernels import Kernels
from optimum_gaudi.cli import main


def test_the_report_on_a_cpu(capsys):
    assert main(["doctor", "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["versions"]["torch"].split("+")[0], report["device"]["name"]) == (
        torch.__version__.split("+")[0],
        "CPU",
    )
    assert [check["status"] for check in report["checks"]] == ["ok"] * 3 + ["skipped"] * 2 + ["ok"] * 6 + [
        "skipped"
    ] * 2


def test_a_wrong_kernel_is_found_and_the_way_around_it_named(monkeypatch, capsys):
    right = Kernels.ctc_loss
    monkeypatch.setattr(Kernels, "ctc_loss", lambda *args: 1.01 * right(*args))
    assert main(["doctor", "--device", "cpu"]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert len(failures) == 2
    # The gradient is that of the squared loss, so it is off by twice as much.
    assert "CTC loss: relative error 2.0e-02" in failures[0] and "--use_fused_ctc False" in failures[0]


def test_frozen_randomness_is_found(monkeypatch, capsys):
    rand = torch.rand
    monkeypatch.setattr(torch, "rand", lambda *args, **kwargs: rand(*args, **kwargs, generator=torch.Generator()))
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "drew only 1 different masks" in capsys.readouterr().out


def test_a_bridge_that_refuses_this_torch_gets_one_line(monkeypatch, capsys):
    def refuse(name):
        raise AssertionError("Stock PyTorch is not supported in Lazy mode.")

    monkeypatch.setattr("optimum_gaudi.backends.hpu.bridge.find_spec", lambda name: True)
    monkeypatch.setattr("optimum_gaudi.backends.hpu.bridge.import_module", refuse)
    assert main(["doctor"]) == 2
    assert "does not load (Stock PyTorch is not supported in Lazy mode). Use the torch" in capsys.readouterr().err
