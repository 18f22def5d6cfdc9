"""Rules of the package's structure that no import linter sees."""

import ast
import inspect
import re

import torch
import transformers

from .helpers import ROOT

PACKAGE = ROOT / "optimum_gaudi"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def test_only_the_models_look_at_a_models_kind():
    guess = r"is_encoder_decoder|\.model_type|\.architectures\W+\w+ in|endswith\(.For|hasattr\((type\()?(head|model)\b"
    guess += r"|.(input_values|input_features). in |isinstance\(\w+, (Wav2Vec2|Whisper)"
    found = {name for name, source in SOURCES.items() if re.search(guess, source)}
    assert "models/registry.py" in found and all(name.startswith("models/") for name in found)


def test_only_compat_touches_transformers_private_names():
    theirs = [transformers.Trainer, transformers.GenerationConfig, transformers.PretrainedConfig]
    theirs += [transformers.PreTrainedModel, transformers.Wav2Vec2Model, transformers.WavLMModel]
    theirs += [transformers.WhisperForConditionalGeneration.generate, transformers.utils.cached_file]
    source = "".join(inspect.getsource(inspect.getmodule(inspect.unwrap(each))) for each in theirs)
    private = set(re.findall(r"(?:def |self\.|cls\.|\n    )(_[a-z]\w+)", source)) - set(dir(torch.nn.Conv1d(1, 1, 1)))

    def used(source):
        nodes = list(ast.walk(ast.parse(source)))
        words = {getattr(node, field, None) for node in nodes for field in ("attr", "arg", "name", "id", "value")}
        return private & words - set(re.findall(r"^def (\w+)", source, re.M))

    assert {"_attn_implementation", "_save_checkpoint", "_supports_sdpa"} <= used(SOURCES["compat.py"])
    assert {name: used(source) for name, source in SOURCES.items() if used(source)}.keys() == {"compat.py"}
