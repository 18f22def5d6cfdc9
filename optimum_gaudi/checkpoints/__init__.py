"""Loading checkpoints, with one-line errors."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoFeatureExtractor, AutoTokenizer, PretrainedConfig

from ..adapter import ensure_adapted
from ..compat import LOAD_IN_FLOAT32, hub_file, unpartitioned
from ..errors import UsageError, first_line, some_of
from ..log import logger
from ..models.frontend import Frontend
from ..models.port import Port, Task
from ..models.registry import check_model_type, port_for
from .identity import digest_of_all, file_digest, setting_files, weight_files
from .lora import LoraFolder

# While it loads, transformers patches its own classes. Two threads at once would leave them so, and weights untied.
_LOADING = threading.RLock()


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

    def config(self, task: Task | None = None) -> Any:
        """That of a model with a port, and with a head for `task` if one is given."""
        remedy = "Give a folder with a config.json, or a model name on the Hugging Face Hub that you can reach"
        with self._explained("model", remedy):
            lora = None if (Path(self.name) / "config.json").is_file() else LoraFolder.at(self.name)
            try:
                config = AutoConfig.from_pretrained(source := lora.base if lora else self.name, **self._hub_options())
            except ValueError:  # As for a type that this transformers does not know.
                if model_type := PretrainedConfig.get_config_dict(source, **self._hub_options())[0].get("model_type"):
                    check_model_type(model_type, self.name, task)
                raise
            if lora:
                lora.fit(config)
        port_for(config, self.name, task)
        return config

    def port(self, config: Any = None) -> Port:
        return port_for(config or self.config(), self.name)

    def task(self) -> Task | None:
        """That of the head which it was saved with."""
        port = self.port(config := self.config())
        return next((task for task in port.tasks if port.has_head(config, task)), None)

    def frontend(self, config: Any) -> Frontend:
        return self.port(config).frontend(config, self.feature_extractor())

    def feature_extractor(self) -> Any:
        with self._explained("feature extractor of", "Save the processor beside the model"):
            return AutoFeatureExtractor.from_pretrained(self.name, **self._hub_options())

    def has_vocabulary(self) -> bool:
        return self._has("vocab.json") or self._has("tokenizer.json")

    def _has(self, file: str) -> bool:
        return self.locate(file) is not None

    def locate(self, file: str) -> str | None:
        """The path of one of its files, which is downloaded if need be."""
        if Path(self.name).is_dir():
            return str(path) if (path := Path(self.name, file)).is_file() else None
        with self._explained("model", "Give a folder, or a name on the Hugging Face Hub that you can reach"):
            return hub_file(self.name, file, **self._hub_options())

    def folder(self, name: str) -> list[Path]:
        """The files in one of its folders, which are downloaded if need be."""
        root = self.name
        if not Path(root).is_dir():
            with self._explained("model", "Give a folder, or a name on the Hugging Face Hub that you can reach"):
                root = snapshot_download(root, allow_patterns=f"{name}/*", **self._hub_options())
        return sorted(path for path in Path(root, name).glob("[!.]*") if path.is_file())

    def weights_digest(self) -> str:
        with self._explained("weights of", "Check that they are whole"):
            return digest_of_all(list(map(file_digest, weight_files(self.locate))))

    def files(self, language: str | None) -> list[str]:
        """Those whose content decides what it writes."""
        with self._explained("weights of", "Check that they are whole"):
            lora = LoraFolder.at(self.name)
            base = weight_files(self.or_else(lora.base).locate) if lora else []
            return [*base, *weight_files(self.locate), *setting_files(self.locate, language)]

    def tokenizer(self, language: str | None = None) -> Any:
        """With a `language`, that vocabulary of a multilingual CTC checkpoint."""
        if not self.has_vocabulary():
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
        is_own = Path(self.name).is_dir() and not any(Path(self.name).glob(f"adapter.{language}.*"))
        if is_own and getattr(self.tokenizer(), "target_lang", None) == language:
            return  # It was saved in the middle of that language's run, so the model has them.
        with self._explained(f"{language} adapter of", f"Check that it has adapter.{language}.safetensors"):
            model.load_adapter(language, **self._hub_options())

    def model(self, task: Task, config: Any, *, new_head: bool = False) -> tuple[Any, list[str]]:
        """The adapted model in fp32, and the names of the weights that the checkpoint lacks.

        With `new_head` the last layer is initialised afresh, even where the checkpoint's has its size.
        """
        port = port_for(config, self.name, task)
        with self._explained("LoRA settings of", "Check its adapter_config.json"):
            lora = LoraFolder.at(self.name)
        if lora:
            return self._with_lora(lora, task, config, new_head)
        with (
            self._explained("weights of", "Check that model.safetensors is whole and matches config.json"),
            unpartitioned(),
            _LOADING,
        ):
            model, report = port.tasks[task].from_pretrained(
                self.name,
                config=config,
                ignore_mismatched_sizes=new_head,
                output_loading_info=True,
                **LOAD_IN_FLOAT32,
                **self._hub_options(),
            )
        missing = set(report["missing_keys"])
        missing |= {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
        if new_head:
            missing -= _renew_head(model, port.head(task))
        for name in [name for name in missing if name.endswith("masked_spec_embed")]:
            # Common in published checkpoints, and some transformers releases leave it uninitialised.
            torch.nn.init.uniform_(model.get_parameter(name))
            missing.remove(name)
        ensure_adapted(model)
        return model.float(), sorted(missing)

    def _with_lora(self, lora: LoraFolder, task: Task, config: Any, new_head: bool) -> tuple[Any, list[str]]:
        base, own = self.or_else(lora.base), self.config(task)
        if lora.base_digest() not in (None, base.weights_digest()):
            raise UsageError(
                f"{self.name} was trained on other weights than {lora.base} has now. Restore those, or correct "
                "base_model_name_or_path in its adapter_config.json."
            )
        if new_head:
            raise UsageError(f"{self.name} holds only LoRA matrices and their head. Start from the run's own folder.")
        head = self.port(own).head(task)
        model, missing = base.model(task, config, new_head=bool(head.head_layers))
        with self._explained("LoRA weights of", "Check that adapter_model.safetensors is whole"):
            return lora.merged_into(model), [name for name in missing if not name.startswith(head.head_layers)]

    def _hub_options(self) -> dict[str, Any]:
        options = {"cache_dir": self.cache_dir, "token": self.token, "revision": self.revision}
        return {key: value for key, value in options.items() if value is not None}

    @contextmanager
    def _explained(self, what: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # The Hub client, safetensors and transformers share no error type.
            raise UsageError(f"Cannot load the {what} {self.name} ({first_line(error)}). {remedy}.") from error


def _renew_head(model: Any, head: Any) -> set[str]:
    last = head.head_layers[-1]
    torch.nn.init.normal_(getattr(model, last).weight, std=model.config.initializer_range)
    torch.nn.init.zeros_(getattr(model, last).bias)
    return {f"{last}.weight", f"{last}.bias"}


def check_new_weights(checkpoint: Checkpoint, model: Any, names: list[str]) -> None:
    """Heads and adapters may be new. Any other weight that is missing would start from noise, unasked."""
    backbone = f"{model.base_model_prefix}."
    if lost := [
        name for name in names if name.startswith(backbone) and not re.search("adapter|intermediate_ffn", name)
    ]:
        raise UsageError(
            f"{checkpoint.name} lacks the weights {some_of(lost)}. Check that its config.json belongs to its weights."
        )
    if names:
        logger.info("Not in the checkpoint, so newly initialised: %s.", some_of(names))


def languages_of(tokenizer: Any) -> list[str]:
    """Those of a multilingual CTC vocabulary, as MMS has."""
    return sorted(tokenizer.vocab) if getattr(tokenizer, "target_lang", None) else []
