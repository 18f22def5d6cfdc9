"""Guarding the folder that a run writes to."""

import re
from pathlib import Path

from ..errors import UsageError
from ..training.checkpoints import store

# Everything that a run may write beside its checkpoints.
_RUN_FILE = re.compile(
    r"(all|train|eval)_results\.json|trainer_state\.json|training_args\.bin"
    r"|(gaudi_|preprocessor_|processor_|tokenizer_|)config\.json|(vocab|added_tokens|special_tokens_map)\.json"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|pytorch_model\.bin"
)


def check_output_folder(folder: Path, overwrite: bool, resume: str | bool | None) -> None:
    """Refuse a folder that holds a run, unless that run is to be replaced or continued. Changes nothing."""
    found = store.checkpoints_in(folder) + _entries(folder, _RUN_FILE)
    if found and not overwrite and not resume:
        raise UsageError(
            f"{folder} already holds a run ({found[0].name}). Choose another --output_dir, replace the run with "
            "--overwrite_output_dir, or continue it with --resume_from_checkpoint."
        )


def forget_earlier_run(folder: Path, keep: Path) -> None:
    """Delete the checkpoints and results of a run that is being replaced, except the folder `keep`.

    Left in place they would pass for the new run's, and checkpoint rotation would delete the new ones first.
    """
    store.recover(folder)
    store.delete(*(old for old in store.checkpoints_in(folder) if old.resolve() != keep.resolve()))
    for results in _entries(folder, re.compile(r"(all|train|eval)_results\.json")):
        results.unlink()


def _entries(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.glob("*") if pattern.fullmatch(path.name))
