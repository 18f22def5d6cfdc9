"""The commands as functions, for corpora that are in memory."""

import os
from dataclasses import fields
from typing import Any

from .checkpoints import Checkpoint
from .data.corpora.corpus import ReadOptions
from .errors import UsageError
from .inference.jobs import commands
from .inference.transcriber import Transcriber
from .recipes import recipe_for


def finetune(
    model: str | os.PathLike[str], data: Any, output_dir: str | os.PathLike[str], **flags: Any
) -> dict[str, float]:
    """`optimum-gaudi finetune`, with its flags as keywords. `data` may also be a `Dataset` or `DatasetDict`."""
    name = os.fspath(model)
    checkpoint = Checkpoint(name, *map(flags.get, ("cache_dir", "token", "model_revision")))
    recipe = recipe_for(checkpoint.port().recognition_task)
    flags = recipe.defaults | flags
    flags |= {"model_name_or_path": name, "dataset_name": data, "output_dir": os.fspath(output_dir)}
    classes = recipe.arguments
    shares = [{each.name: flags.pop(each.name) for each in fields(kind) if each.name in flags} for kind in classes]
    if flags:
        raise UsageError(f"Unknown keyword {next(iter(flags))!r}. See optimum-gaudi finetune --help_all.")
    return recipe(*(kind(**share) for kind, share in zip(classes, shares, strict=True))).run()


def evaluate(
    model: str | os.PathLike[str] | Transcriber,
    data: Any,
    *,
    split: str | None = None,
    audio_column_name: str | None = None,
    text_column_name: str | None = None,
    normalization: str = "standard",
    encoding: str | None = None,
) -> dict[str, Any]:
    """What `optimum-gaudi evaluate --json` prints. `data` may also be a `Dataset` or `DatasetDict`."""

    def load() -> Transcriber:
        return model if isinstance(model, Transcriber) else Transcriber.from_pretrained(model)

    options = ReadOptions(audio_column=audio_column_name, text_column=text_column_name, encoding=encoding)
    return commands.evaluate(data, load, options, split=split, normalization=normalization)
