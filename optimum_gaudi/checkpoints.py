"""Loading CTC checkpoints, with one-line errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForCTC, AutoTokenizer
from transformers.utils import cached_file

from .adapter import PORTS, ensure_adapted
from .compat import unpartitioned
from .errors import UsageError, first_line


@dataclass(frozen=True)
class Checkpoint:
    """A model folder or a name on the Hugging Face Hub."""

    name: str
    cache_dir: str | None = None
    token: str | None = None
    revision: str | None = None

    def config(self) -> Any:
        remedy = "Give a folder with a config.json, or a model name on the Hugging Face Hub that you can reach"
        with self._explained("model", remedy):
            config = AutoConfig.from_pretrained(self.name, **self._hub_options())
        if config.model_type not in PORTS:
            raise UsageError(
                f"{self.name} is a {config.model_type} model, which has no Gaudi port. "
                f"Choose a checkpoint of type {', '.join(PORTS)}."
            )
        return config

    def feature_extractor(self) -> Any:
        with self._explained("feature extractor of", "Save the processor beside the model"):
            return AutoFeatureExtractor.from_pretrained(self.name, **self._hub_options())

    def has_vocabulary(self) -> bool:
        if Path(self.name).is_dir():
            return (Path(self.name) / "vocab.json").is_file()
        with self._explained("vocabulary of", "Check the name and your connection"):
            found = cached_file(
                self.name, "vocab.json", _raise_exceptions_for_missing_entries=False, **self._hub_options()
            )
        return found is not None

    def tokenizer(self) -> Any:
        if not self.has_vocabulary():
            raise UsageError(f"{self.name} has no vocab.json. Save its tokenizer there, or fine-tune it first.")
        with self._explained("tokenizer of", "Save the processor beside the model"):
            return AutoTokenizer.from_pretrained(self.name, **self._hub_options())

    def ctc_model(self, config: Any, *, new_head: bool = False) -> tuple[Any, list[str]]:
        """The adapted model in fp32, and the names of the weights that the checkpoint lacks.

        With `new_head`, the checkpoint's own CTC head is discarded, even where its size fits.
        """
        with (
            self._explained("weights of", "Check that model.safetensors is whole and matches config.json"),
            unpartitioned(),
        ):
            model, report = AutoModelForCTC.from_pretrained(
                self.name,
                config=config,
                ignore_mismatched_sizes=new_head,
                output_loading_info=True,
                **self._hub_options(),
            )
        missing = set(report["missing_keys"])
        missing |= {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
        if new_head:
            torch.nn.init.normal_(model.lm_head.weight, std=config.initializer_range)
            torch.nn.init.zeros_(model.lm_head.bias)
        for name in [name for name in missing if name.endswith("masked_spec_embed")]:
            # Common in published checkpoints, and some transformers releases leave it uninitialised.
            torch.nn.init.uniform_(model.get_parameter(name))
            missing.remove(name)
        ensure_adapted(model)
        return model.float(), sorted(missing)

    def _hub_options(self) -> dict[str, Any]:
        options = {"cache_dir": self.cache_dir, "token": self.token, "revision": self.revision}
        return {key: value for key, value in options.items() if value is not None}

    @contextmanager
    def _explained(self, what: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub client, safetensors and transformers share no error type.
            raise UsageError(f"Cannot load the {what} {self.name} ({first_line(error)}). {remedy}.") from error
