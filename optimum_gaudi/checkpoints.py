"""Loading checkpoints, with one-line errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoFeatureExtractor, AutoTokenizer
from transformers.utils import cached_file

from .adapter import PORTS, ensure_adapted
from .compat import unpartitioned
from .errors import UsageError, first_line, some_of


@dataclass(frozen=True)
class Checkpoint:
    """A model folder or a name on the Hugging Face Hub."""

    name: str
    cache_dir: str | None = None
    token: str | None = None
    revision: str | None = None

    def or_else(self, name: str | None) -> "Checkpoint":
        """The checkpoint that a flag such as --config_name names, if it names one."""
        return self if name is None else replace(self, name=name, revision=None)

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
        return self._has("vocab.json")

    def _has(self, file: str) -> bool:
        if Path(self.name).is_dir():
            return (Path(self.name) / file).is_file()
        with self._explained("vocabulary of", "Check the name and your connection"):
            found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self._hub_options())
        return found is not None

    def tokenizer(self, language: str | None = None) -> Any:
        """With a `language`, that vocabulary of a multilingual CTC checkpoint."""
        if not (self.has_vocabulary() or self._has("tokenizer.json")):
            raise UsageError(f"{self.name} has no vocab.json. Save its tokenizer there, or fine-tune it first.")
        with self._explained("tokenizer of", "Save the processor beside the model"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, **self._hub_options())
        if language is not None:
            if language not in (languages := languages_of(tokenizer)):
                remedy = f"Choose among {some_of(languages, 12)}" if languages else "It has only one, so name none"
                raise UsageError(f"{self.name} has no vocabulary for the language {language!r}. {remedy}.")
            tokenizer = AutoTokenizer.from_pretrained(self.name, target_lang=language, **self._hub_options())
        return tokenizer

    def load_adapter(self, model: Any, language: str) -> None:
        """Give `model` the attention adapters and the CTC head of `language`."""
        with self._explained(f"{language} adapter of", f"Check that it has adapter.{language}.safetensors"):
            model.load_adapter(language, **self._hub_options())

    def model(self, auto_class: Any, config: Any, *, new_head: str | None = None) -> tuple[Any, list[str]]:
        """The adapted model in fp32, and the names of the weights that the checkpoint lacks.

        The linear layer `new_head` is initialised afresh, even where the checkpoint's has its size.
        """
        with (
            self._explained("weights of", "Check that model.safetensors is whole and matches config.json"),
            unpartitioned(),
        ):
            model, report = auto_class.from_pretrained(
                self.name,
                config=config,
                ignore_mismatched_sizes=new_head is not None,
                output_loading_info=True,
                **self._hub_options(),
            )
        missing = set(report["missing_keys"])
        missing |= {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
        if new_head:
            torch.nn.init.normal_(getattr(model, new_head).weight, std=config.initializer_range)
            torch.nn.init.zeros_(getattr(model, new_head).bias)
            missing -= {f"{new_head}.weight", f"{new_head}.bias"}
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


def languages_of(tokenizer: Any) -> list[str]:
    """Those of a multilingual CTC vocabulary, as MMS has."""
    return sorted(tokenizer.vocab) if getattr(tokenizer, "target_lang", None) else []
