"""GaudiConfig and its file, gaudi_config.json. Imports no torch: its op lists must be declared before that."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from ..bridge_environment import export_autocast_lists
from ..errors import UsageError, first_line

GAUDI_CONFIG_NAME = "gaudi_config.json"


class GaudiConfig:
    """Choices for training on a Gaudi card, in optimum-habana's format. Keys that it does not know are kept."""

    def __init__(
        self,
        *,
        use_torch_autocast: bool = False,
        use_fused_adam: bool = False,
        use_fused_clip_norm: bool = False,
        use_dynamic_shapes: bool = False,
        autocast_bf16_ops: list[str] | None = None,
        autocast_fp32_ops: list[str] | None = None,
        **other: Any,
    ) -> None:
        self.use_torch_autocast = use_torch_autocast
        self.use_fused_adam = use_fused_adam
        self.use_fused_clip_norm = use_fused_clip_norm
        self.use_dynamic_shapes = use_dynamic_shapes
        self.autocast_bf16_ops = autocast_bf16_ops
        self.autocast_fp32_ops = autocast_fp32_ops
        for name, value in vars(self).items():
            if name.startswith("use_") and not isinstance(value, bool):
                raise UsageError(f"The Gaudi config has {name}={value!r}. Set it to true or false.")
            names = [] if value is None or name.startswith("use_") else value
            if not isinstance(names, list) or not all(isinstance(op, str) for op in names):
                raise UsageError(f"The Gaudi config has {name}={value!r}. Give a list of op names, or null.")
        vars(self).update(other)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str] | None,
        *,
        cache_dir: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        **overrides: Any,
    ) -> "GaudiConfig":
        """Read a JSON file, a folder that holds gaudi_config.json, or a repository on the Hugging Face Hub.

        None, as scripts pass without --gaudi_config_name, gives the fused optimizer and clipping.
        """
        if pretrained_model_name_or_path is None:
            defaults: dict[str, Any] = {"use_fused_adam": True, "use_fused_clip_norm": True}
            return cls(**defaults | overrides)
        name = os.fspath(pretrained_model_name_or_path)
        file = Path(name, GAUDI_CONFIG_NAME) if os.path.isdir(name) else Path(name)
        try:
            if not os.path.exists(name):
                hub: dict[str, Any] = {"cache_dir": cache_dir, "revision": revision, "token": token}
                file = Path(hf_hub_download(name, GAUDI_CONFIG_NAME, local_files_only=local_files_only, **hub))
            values = dict(json.loads(file.read_text(encoding="utf-8-sig")))
        except Exception as error:  # The Hub client's errors have no common type.
            raise UsageError(
                f"Cannot load the Gaudi config {name} ({first_line(error)}). "
                f"Give a {GAUDI_CONFIG_NAME}, its folder or its Hub name, or drop --gaudi_config_name."
            ) from error
        return cls(**values | overrides)

    def declare_autocast_bf16_fp32_ops(self) -> None:
        """Make the two op lists the card's autocast lists, if both are set. Call it before importing torch."""
        if self.autocast_bf16_ops is not None and self.autocast_fp32_ops is not None:
            export_autocast_lists(self.autocast_bf16_ops, self.autocast_fp32_ops)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, GAUDI_CONFIG_NAME).write_text(self.to_json_string(), encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GaudiConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"GaudiConfig {self.to_json_string()}"
