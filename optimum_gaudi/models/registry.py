"""The table of ports."""

from importlib import import_module
from typing import Any

import transformers
from transformers import CONFIG_MAPPING

from ..errors import UsageError
from .port import Port, Task

# A checkpoint's `model_type`, and the module that has its `PORT`.
_MODULES = {
    "wav2vec2": ".wav2vec2",
    "hubert": ".hubert",
    "data2vec-audio": ".data2vec_audio",
    "unispeech": ".unispeech",
    "unispeech-sat": ".unispeech_sat",
    "wavlm": ".wavlm",
    "wav2vec2-conformer": ".wav2vec2_conformer",
    "wav2vec2-bert": ".wav2vec2_bert",
    "parakeet_ctc": ".parakeet",
    "parakeet_tdt": ".parakeet_tdt",
    "parakeet_rnnt": ".parakeet_rnnt",
    "whisper": ".whisper",
}
# For those that the oldest supported transformers lacks.
_FIRST_RELEASES = {"parakeet_ctc": "4.57", "parakeet_tdt": "5.9", "parakeet_rnnt": "5.12"}
PORTS: dict[str, Port] = {
    name: import_module(module, __package__).PORT for name, module in _MODULES.items() if name in CONFIG_MAPPING
}


def port_for(config: Any, name: str, task: Task | None = None) -> Port:
    """The port of the checkpoint `name`, which must have `task` if one is given."""
    check_model_type(config.model_type, name, task)
    return PORTS[config.model_type]


def check_model_type(model_type: str, name: str, task: Task | None) -> None:
    if model_type in _FIRST_RELEASES and model_type not in PORTS:
        raise UsageError(
            f"{name} is a {model_type} model, which transformers {transformers.__version__} lacks. "
            f"Install transformers {_FIRST_RELEASES[model_type]} or later."
        )
    fitting = [each for each, port in PORTS.items() if task is None or task in port.tasks]
    if model_type not in fitting:
        raise UsageError(
            f"{name} is a {model_type} model, which has no Gaudi port{f' for {task}' if task else ''}. "
            f"Choose a checkpoint of type {', '.join(fitting)}."
        )
