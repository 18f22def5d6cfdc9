"""The commands as functions. Their keywords are the commands' flags."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from .backends import select_backend
from .bridge_environment import export, variables_for
from .checkpoints import Checkpoint
from .errors import UsageError
from .inference.transcriber import Transcriber
from .jobs import commands, evaluation
from .recipes import recipe_for

_Path = str | os.PathLike[str]


def finetune(model: _Path, data: Any, output_dir: _Path, **flags: Any) -> dict[str, Any]:
    """`optimum-gaudi finetune`, with its flags as keywords. `data` may also be a `Dataset` or `DatasetDict`."""
    name = os.fspath(model)
    _set_up_the_bridge(flags)
    if (device := str(flags.pop("device", "auto"))) != "auto":
        select_backend(device)
        flags |= {"hpu": {"use_habana": True}, "cpu": {"use_cpu": True}, "cuda": {"use_habana": False}}[device]
    checkpoint = Checkpoint(name, *map(flags.get, ("cache_dir", "token", "model_revision")))
    recipe = recipe_for(checkpoint.port().recognition_task)
    flags = recipe.defaults | dict.fromkeys(recipe.left_open) | flags
    flags |= {"model_name_or_path": name, "dataset_name": data, "output_dir": os.fspath(output_dir)}
    classes = recipe.arguments
    shares = [{each.name: flags.pop(each.name) for each in fields(kind) if each.name in flags} for kind in classes]
    if "dtype" in flags:
        raise UsageError("dtype is for inference, and nothing trains in 8 bits. Train with bf16=True or False.")
    if flags:
        raise UsageError(f"Unknown keyword {next(iter(flags))!r}. See optimum-gaudi finetune --help_all.")
    return recipe(*(kind(**share) for kind, share in zip(classes, shares, strict=True))).run()


def evaluate(model: _Path | Transcriber | Sequence[_Path | Transcriber], data: Any, **flags: Any) -> dict[str, Any]:
    """What `optimum-gaudi evaluate --json` prints, for one model or a list of them, or for one classifier.

    `data` may also be a `Dataset` or `DatasetDict`.
    """
    _set_up_the_bridge(flags)
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    return evaluation.evaluate(models, data, **flags)


def transcribe(model: _Path, inputs: Any, output: _Path | None, **flags: Any) -> dict[str, Any]:
    """`optimum-gaudi transcribe`, a job that a second call resumes. `inputs` is a path, several, or a dataset.

    Returns the numbers of "clips" and of those "written" now, and lists what "failed", what is "outdated" but was
    kept for an edit, and all "warnings".
    """
    _set_up_the_bridge(flags)
    return commands.transcribe(_name_of(model), inputs, output, **flags)


def align(model: _Path, inputs: Any, output: _Path | None, **flags: Any) -> dict[str, Any]:
    """`optimum-gaudi align`. It takes and returns what `transcribe` does."""
    _set_up_the_bridge(flags)
    return commands.align(_name_of(model), inputs, output, **flags)


def _name_of(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        raise UsageError("A job knows its model by its files. Pass a folder or a name, or call transcribe_many.")
    return os.fspath(model)


def _set_up_the_bridge(flags: dict[str, Any]) -> None:
    export(variables_for(flags.pop("hpu_mode", None), flags.pop("recipe_cache_dir", None)))
