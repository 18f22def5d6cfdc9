"""The commands as functions, for corpora that are in memory."""

import os
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from .backends import select_backend
from .bridge_environment import export, variables_for
from .checkpoints import Checkpoint
from .data.corpora.corpus import ReadOptions
from .errors import UsageError
from .inference.jobs import accuracy, evaluation
from .inference.jobs.commands import transcribing
from .inference.jobs.crew import Model
from .inference.transcriber import Transcriber
from .inference.vectors.loading import Loader
from .recipes import recipe_for

_Model = str | os.PathLike[str] | Transcriber


def finetune(
    model: str | os.PathLike[str], data: Any, output_dir: str | os.PathLike[str], **flags: Any
) -> dict[str, Any]:
    """`optimum-gaudi finetune`, with its flags as keywords. `data` may also be a `Dataset` or `DatasetDict`."""
    name = os.fspath(model)
    export(variables_for(flags.pop("hpu_mode", None), flags.pop("recipe_cache_dir", None)))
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


def evaluate(
    model: _Model | Sequence[_Model],
    data: Any,
    *,
    split: str | None = None,
    audio_column_name: str | None = None,
    text_column_name: str | None = None,
    normalization: str = "standard",
    encoding: str | None = None,
    audio_root: str | None = None,
    channel: int | None = None,
    layout: str | None = None,
    label_column_name: str | None = None,
) -> dict[str, Any]:
    """What `optimum-gaudi evaluate --json` prints, for one model or a list of them, or for one classifier.

    `data` may also be a `Dataset` or `DatasetDict`. To choose a device or a language, pass a `Transcriber`.
    """
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not models:
        raise UsageError("The list of models is empty. Give at least one.")
    options = ReadOptions(
        audio_column=audio_column_name,
        text_column=text_column_name,
        encoding=encoding,
        audio_root=audio_root,
        channel=channel,
        layout=layout,
        label_column=label_column_name,
    )
    names = [os.fspath(each) for each in models if not isinstance(each, Transcriber)]
    if accuracy.is_classifier(names, len(models)):
        classifier = Model(names[0], partial(Loader(names[0]).classifier, 1))
        return accuracy.evaluate_classifier(data, classifier, options, split=split)
    return evaluation.evaluate(data, list(map(_to_load, models)), options, split=split, normalization=normalization)


def _to_load(model: Any) -> Model:
    if isinstance(model, Transcriber):
        return Model(model.model.name_or_path or type(model.model).__name__, lambda: model._engine)
    return Model(os.fspath(model), partial(transcribing, model))
