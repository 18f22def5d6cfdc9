"""Variables that the Gaudi bridge reads once, as it loads. In eager mode `import torch` loads it, so no torch here."""

import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from .errors import UsageError
from .files import cache_folder


def bridge_is_loaded() -> bool:
    return "habana_frameworks.torch" in sys.modules


def variables_for(hpu_mode: str | None, recipe_cache_dir: str | os.PathLike[str] | None) -> dict[str, str]:
    variables = {}
    if hpu_mode not in (None, "lazy", "eager"):
        raise UsageError(f"Unknown hpu_mode {hpu_mode!r}. Choose lazy or eager.")
    if hpu_mode is not None:
        variables["PT_HPU_LAZY_MODE"] = "1" if hpu_mode == "lazy" else "0"
    if recipe_cache_dir is not None:
        if "," in (folder := os.path.abspath(os.path.expanduser(recipe_cache_dir))):
            raise UsageError(f"The Gaudi bridge cannot use {folder}. Choose a --recipe_cache_dir without a comma.")
        variables["PT_HPU_RECIPE_CACHE_CONFIG"] = f"{folder},false,1024"
    return variables


def export(variables: Mapping[str, str]) -> None:
    """Set `variables`, or refuse if the bridge has already loaded with other values."""
    if bridge_is_loaded() and any(os.environ.get(name) != value for name, value in variables.items()):
        settings = " ".join(f"{name}={value}" for name, value in variables.items())
        raise UsageError(f"The Gaudi bridge is already loaded and reads these only once. Start Python with {settings}")
    os.environ.update(variables)


def choose_card(local_rank: int) -> None:
    """Among HABANA_VISIBLE_MODULES, before the first use of the device. Without that, the bridge takes any free one."""
    if (modules := os.environ.get("HABANA_VISIBLE_MODULES")) and "HLS_MODULE_ID" not in os.environ:
        if local_rank >= len(modules.split(",")):
            raise UsageError(f"HABANA_VISIBLE_MODULES is {modules}. Start no more processes here than it has cards.")
        os.environ["HLS_MODULE_ID"] = modules.split(",")[local_rank].strip()


def export_autocast_lists(bf16_ops: Sequence[str], fp32_ops: Sequence[str]) -> None:
    """Replace the bridge's built-in autocast lists, unless the environment already names files with these ops."""
    lists = {"PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": bf16_ops, "PT_HPU_AUTOCAST_FP32_OPS_LIST": fp32_ops}
    export({name: _file_of(ops) for name, ops in lists.items() if _ops_in(os.environ.get(name)) != set(ops)})


def _ops_in(path: str | None) -> set[str] | None:
    return set(Path(path).read_text().split()) if path and Path(path).is_file() else None


def _file_of(ops: Sequence[str]) -> str:
    """A lasting file named after its content, so that the remedy in an error still works in the next process."""
    content = "".join(f"{op}\n" for op in ops)
    folder = cache_folder()
    path = folder / f"autocast-{hashlib.sha256(content.encode()).hexdigest()[:12]}.txt"
    folder.mkdir(parents=True, exist_ok=True)
    # Another rank may be reading it.
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_text(content)
    return str(unfinished.replace(path))
