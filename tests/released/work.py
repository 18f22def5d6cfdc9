"""What users did with a release. Run as a script, with that release first on the path."""

import json
import os
import pickle
import sys
from contextlib import suppress
from inspect import getmembers, isclass, isroutine, signature
from pathlib import Path

import optimum_gaudi
from optimum_gaudi import Transcriber, adapt_model, ops, restore_transformers, utils
from optimum_gaudi.cli import main


def signatures():
    """Of each public function, class and method of our own."""
    found = {"main": main}
    for module in (optimum_gaudi, ops, utils):
        for name in set(module.__all__) - {"__version__"}:
            found[name] = value = getattr(module, name)
            for member, method in getmembers(value, isroutine) if isclass(value) else ():
                if not member.startswith("_") and str(getattr(method, "__module__", None)).startswith("optimum_gaudi"):
                    found[f"{name}.{member}"] = method
    return {name: parameters_of(each) for name, each in found.items()}


def parameters_of(function):
    parameters = signature(function).parameters.values()
    return [[each.name, each.kind.name, repr(each.default).partition(" at 0x")[0]] for each in parameters]


def print_every_flag():
    for command in ("transcribe", "evaluate", "check", "doctor", "benchmark"):
        with suppress(SystemExit):
            main([command, "--help"])
    for command in ("finetune", "finetune-seq2seq", "train-classifier", "pretrain"):
        with suppress(SystemExit):
            main([command, "--help_all"])


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    folder = Path(job["folder"])
    assert optimum_gaudi.__file__.startswith(os.environ["RELEASE"])
    for words in job["commands"]:
        assert main(words) == 0
    for name, model in job.get("models", {}).items():
        restore_transformers()
        transcriber = Transcriber.from_pretrained(model, device="cpu", dtype="float32")
        transcript = transcriber.transcribe(job["clip"])
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((adapt_model(transcriber.model), transcript)))
    if job.get("interface"):
        (folder / "signatures.json").write_text(json.dumps(signatures()))
        print_every_flag()
