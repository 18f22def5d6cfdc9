"""The variable QUANT_CONFIG, which names a JSON file in Neural Compressor's format."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import UsageError, first_line
from .measurements import FILE

_SWITCHED_OFF = ("use_qdq", "recalc_scales", "ignore_modules_wo_measures", "dynamic_quantization")
_CHOICES = {
    "mode": ("MEASURE", "QUANTIZE"),
    "scale_method": ("maxabs_hw", "maxabs_pow2"),
    # These may only say what is done anyway.
    "method": ("HOOKS",),
    "observer": ("maxabs",),
    "fp8_config": ("E4M3",),
    "hp_dtype": ("bf16",),
    "scale_format": ("scalar",),
    "measure_exclude": ("OUTPUT",),
    **dict.fromkeys(_SWITCHED_OFF, ("false",)),
}
_LISTS = ("allowlist", "blocklist")


@dataclass(frozen=True)
class QuantConfig:
    measures: bool = False
    file: Path | None = None
    """Of the measurements."""
    aligned: bool = True
    allowed: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    """Kinds of layer, and patterns for their names."""
    blocked: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())

    @classmethod
    def from_environment(cls) -> "QuantConfig | None":
        if not (path := os.environ.get("QUANT_CONFIG")):
            return None
        try:
            settings = {**json.loads(Path(path).expanduser().read_bytes())}
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"Cannot read {path}, which QUANT_CONFIG names ({first_line(error)}). "
                "Name a file with one JSON object, or unset the variable."
            ) from error
        for name, value in ({"mode": None} | settings).items():
            if name in _CHOICES and str(value).lower() not in map(str.lower, _CHOICES[name]):
                found = (
                    f"sets {name} to {json.dumps(value)}, which is not supported" if name in settings else "has no mode"
                )
                raise UsageError(f"{path} {found}. Set it to {' or '.join(_CHOICES[name])}.")
            if name not in (*_CHOICES, *_LISTS, "dump_stats_path"):
                raise UsageError(f"{path} has the setting {name}, which is not supported. Remove it.")
        if not isinstance(prefix := settings.get("dump_stats_path", "hqt_output/measure"), str) or not prefix:
            raise UsageError(f"In {path}, dump_stats_path is no path. Give one such as ./hqt_output/measure.")
        return cls(
            settings["mode"].upper() == "MEASURE",
            Path(f"{prefix}_{FILE}").expanduser().absolute(),
            settings.get("scale_method", "maxabs_hw").lower() == "maxabs_hw",
            *(_module_list(path, name, settings.get(name, {})) for name in _LISTS),
        )

    def allows(self, name: str, kind: str) -> bool:
        (kinds, patterns), (blocked_kinds, blocked_patterns) = self.allowed, self.blocked
        if kind in blocked_kinds or any(re.search(pattern, name) for pattern in blocked_patterns):
            return False
        return (not kinds or kind in kinds) and (not patterns or any(re.search(each, name) for each in patterns))


def refuse_quant_config(purpose: str, remedy: str = "") -> None:
    if os.environ.get("QUANT_CONFIG"):
        raise UsageError(f"QUANT_CONFIG asks for FP8 inference, and does not apply to {purpose}. Unset it{remedy}.")


def _module_list(path: str, name: str, value: Any) -> Any:
    lists: list[Any] = [value.get(key, []) for key in ("types", "names")] if isinstance(value, Mapping) else [None]
    is_sound = all(isinstance(each, list) and all(isinstance(item, str) for item in each) for each in lists)
    if not is_sound or value.keys() - {"types", "names"}:
        raise UsageError(f'In {path}, {name} has another form. Write {{"types": ["Linear"], "names": ["PATTERN"]}}.')
    for pattern in value.get("names", []):
        try:
            re.compile(pattern)
        except re.error as error:
            raise UsageError(
                f"In {path}, {pattern!r} in {name} is no regular expression ({error}). Correct it."
            ) from error
    return tuple(map(tuple, lists))
