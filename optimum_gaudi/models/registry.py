"""The table of ports."""

from importlib import import_module
from typing import Any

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
    "whisper": ".whisper",
}
PORTS: dict[str, Port] = {name: import_module(module, __package__).PORT for name, module in _MODULES.items()}


def port_for(config: Any, name: str, task: Task | None = None) -> Port:
    """The port of the checkpoint `name`, which must have `task` if one is given."""
    fitting = [model_type for model_type, port in PORTS.items() if task is None or task in port.tasks]
    if config.model_type not in fitting:
        raise UsageError(
            f"{name} is a {config.model_type} model, which has no Gaudi port{f' for {task}' if task else ''}. "
            f"Choose a checkpoint of type {', '.join(fitting)}."
        )
    return PORTS[config.model_type]
