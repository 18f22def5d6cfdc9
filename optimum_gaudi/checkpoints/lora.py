"""A folder that holds only what LoRA trained, as the checkpoints of such a run do."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import GenerationConfig

from ..errors import import_extra

BASE_WEIGHTS = "--model_name_or_path"
"""The key under which a checkpoint's record has the digest of the weights that its run began with."""


@dataclass(frozen=True)
class LoraFolder:
    path: Path
    base: str

    @classmethod
    def at(cls, name: str) -> "LoraFolder | None":
        path = Path(name)
        if not (path / "adapter_config.json").is_file() or any(path.glob("model*.safetensors")):
            return None
        return cls(path, json.loads((path / "adapter_config.json").read_bytes())["base_model_name_or_path"])

    def base_digest(self) -> str | None:
        with suppress(OSError, ValueError, KeyError):
            return json.loads((self.path / "gaudi_checkpoint.json").read_bytes())["flags"][BASE_WEIGHTS]
        return None

    def fit(self, config: Any) -> None:
        """Where the folder has no config of its own, make the base's suit the head that was trained."""
        with safe_open(self.path / "adapter_model.safetensors", "pt") as file:
            for name in (name for name in file.keys() if name.endswith("_head.weight")):  # noqa: SIM118
                config.vocab_size = file.get_slice(name).get_shape()[0]

    def merged_into(self, model: Any) -> Any:
        peft = import_extra("peft", "lora", f"Loading {self.path}")
        trained = [parameter.requires_grad for parameter in model.parameters()]
        model = peft.PeftModel.from_pretrained(model, self.path, torch_device="cpu").merge_and_unload()
        for parameter, is_trained in zip(model.parameters(), trained, strict=True):
            parameter.requires_grad_(is_trained)
        if (self.path / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(self.path)
        return model
