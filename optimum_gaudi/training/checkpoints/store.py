"""The checkpoint-N folders of a run, kept so that a crash at any moment leaves the last whole one usable.

Each has a record, written first to mark it unfinished and again last, with the size of every file.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...errors import UsageError, first_line

RECORD = "gaudi_checkpoint.json"
_FORMAT = 1
_REPLACED, _DELETED = ".replaced-", ".deleted-"


def checkpoints_in(run: Path) -> list[Path]:
    """Whole or not, by ascending step."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def read_record(checkpoint: Path) -> dict[str, Any] | None:
    """None unless the checkpoint is whole. One from another trainer has an empty record."""
    try:
        if not (checkpoint / RECORD).exists():
            json.loads((checkpoint / "trainer_state.json").read_bytes())  # transformers writes it last.
            return {}
        record = json.loads((checkpoint / RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    if record.get("format", _FORMAT) > _FORMAT:
        raise UsageError(f"{checkpoint} was written by a newer release of optimum_gaudi. Upgrade the package.")
    files = record.get("files")
    return record if files and files.items() <= _sizes(checkpoint).items() else None


def record_to_resume(run: Path, wanted: Any) -> dict[str, Any] | None:
    """Of the checkpoint that `--resume_from_checkpoint` stands for, or of another of its run. It changes no file."""
    if not wanted:
        return None
    folders = [*reversed(checkpoints_in(run)), *run.glob(f"{_REPLACED}checkpoint-*")] if wanted is True else [wanted]
    return next((record for folder in folders if (record := read_record(Path(folder))) is not None), None)


def recover(run: Path) -> None:
    """Complete or undo the renames that a crash interrupted."""
    for old in run.glob(f"{_REPLACED}checkpoint-*"):
        new = run / old.name.removeprefix(_REPLACED)
        if read_record(new) is None:
            delete(new)
            old.rename(new)
        else:
            delete(old)
    for leftover in run.glob(f"{_DELETED}*checkpoint-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def begin(checkpoint: Path) -> None:
    """Make an empty, unfinished checkpoint. A whole one of the same step is set aside until `finish`."""
    if read_record(checkpoint) is None:
        delete(checkpoint)
    else:
        checkpoint.rename(checkpoint.with_name(_REPLACED + checkpoint.name))
    checkpoint.mkdir(parents=True)
    _write_record(checkpoint, {})


def finish(checkpoint: Path, notes: dict[str, Any]) -> None:
    sizes = _sizes(checkpoint)
    for name in sizes:
        _flush(checkpoint / name)
    _write_record(checkpoint, notes | {"files": sizes})
    _flush(checkpoint.parent)
    recover(checkpoint.parent)


def abandon(checkpoint: Path) -> None:
    """Free the space of a save that failed, and bring back what it was replacing."""
    if read_record(checkpoint) is None:
        delete(checkpoint)
    recover(checkpoint.parent)


def rotate(run: Path, limit: int, keep: Collection[Path]) -> None:
    """Delete broken checkpoints, then the oldest, down to `limit`; never those in `keep`."""
    found, kept = checkpoints_in(run), {path.resolve() for path in keep}
    spare = sorted((path for path in found if path.resolve() not in kept), key=lambda p: read_record(p) is not None)
    delete(*spare[: max(len(found) - limit, 0)])


def delete(*checkpoints: Path) -> None:
    """Renames first, so that nothing half deleted can pass for a checkpoint."""
    doomed = {path: path.with_name(_DELETED + path.name) for path in checkpoints if path.exists()}
    for path, hidden in doomed.items():
        shutil.rmtree(hidden, ignore_errors=True)
        path.rename(hidden)
    for hidden in doomed.values():
        shutil.rmtree(hidden, ignore_errors=True)


@contextmanager
def explained_if_unwritable(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        # torch.save reports a full disk as a RuntimeError from its archive writer.
        if isinstance(error, RuntimeError) and not re.search("inline_container|StreamWriter|iostream", str(error)):
            raise
        raise UsageError(
            f"Cannot write {folder} ({first_line(error)}). Earlier checkpoints are whole: free some disk space, "
            "then run the same command with --resume_from_checkpoint."
        ) from error


def _sizes(checkpoint: Path) -> dict[str, int]:
    files = (path for path in checkpoint.rglob("*") if path.is_file() and not path.name.startswith(RECORD))
    return {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}


def _write_record(checkpoint: Path, record: dict[str, Any]) -> None:
    draft = checkpoint / f"{RECORD}.draft"
    draft.write_text(json.dumps({"format": _FORMAT} | record, indent=2), encoding="utf-8")
    _flush(draft)
    draft.replace(checkpoint / RECORD)
    _flush(checkpoint)


def _flush(path: Path) -> None:
    if os.name == "posix":  # Windows opens no folder, and flushes no file that is open for reading.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
