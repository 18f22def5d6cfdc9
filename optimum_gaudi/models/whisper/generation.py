"""`generate`: the static decoder wherever it gives stock's result, and stock's loop elsewhere."""

import logging
from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...backends import backend_of
from ...compat import generation_defaults, whisper_max_length
from ...errors import UsageError
from ...log import logger
from ..port import PortedModel
from .decoding.state import DecodingState
from .prompts import prompt_for

# What the static decoder honours, or what has no bearing on the result.
_UNDERSTOOD = frozenset(
    """attention_mask labels language task max_length max_new_tokens use_cache cache_implementation is_multilingual
    suppress_tokens begin_suppress_tokens forced_decoder_ids lang_to_id task_to_id alignment_heads bos_token_id
    eos_token_id pad_token_id decoder_start_token_id no_timestamps_token_id prev_sot_token_id transformers_version
    max_initial_timestamp_index top_k length_penalty num_beams""".split()  # noqa: SIM905
)
_TOKEN_SETTINGS = ("_id", "_ids", "suppress_tokens")
# optimum-habana's arguments for what is always so here.
_LEGACY = ("lazy_mode", "hpu_graphs", "ignore_eos", "static_shapes")
_OF_BEAMS = ("num_beams", "length_penalty")
_NEUTRAL = {"num_return_sequences": 1, "num_beam_groups": 1}
_NEUTRAL |= dict.fromkeys(["top_p", "typical_p", "repetition_penalty", "encoder_repetition_penalty"], 1)


class StaticGeneration(PortedModel):
    decoding_state = DecodingState
    decoding_loop = "optimum_gaudi.execution.decoding:StaticDecoder"
    """The hook for what drives that state. By name, so that a model which was only unpickled finds it too."""

    @property
    def static_decoder(self) -> Any:
        if vars(self).get("_static_decoder") is None or not vars(self)["_static_decoder"].serves(self):
            vars(self)["_static_decoder"] = resolve_name(self.decoding_loop).default_for(self)
        return vars(self)["_static_decoder"]

    @static_decoder.setter
    def static_decoder(self, decoder: Any) -> None:
        vars(self)["_static_decoder"] = decoder

    def generate(self, input_features: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """As stock. Greedy or beam search on one window without timestamps is static; all else says that it is not."""
        kwargs = {name: value for name, value in kwargs.items() if name not in _LEGACY}
        if reason := "a positional argument" if args else self._obstacle(input_features, kwargs):
            _say_once(reason, backend_of(self.proj_out.weight).needs_static_shapes)
            with self.own_forward():
                return super().generate(input_features, *args, **kwargs)  # type: ignore[misc]
        assert input_features is not None
        config, rows = self.generation_config, len(input_features)
        language = kwargs.get("language") or getattr(config, "language", None)
        languages = language if isinstance(language, list | tuple) else [language] * rows
        if len(languages) != rows:
            raise UsageError(f"{len(languages)} languages were given for {rows} clips. Give one, or one for each.")
        prompts = [prompt_for(config, language, kwargs.get("task"), False) for language in languages]
        begin, new_tokens = len(prompts[0]), kwargs.get("max_new_tokens") or config.max_new_tokens
        if new_tokens and begin + new_tokens > self.config.max_target_positions:
            raise UsageError(
                f"Whisper writes {self.config.max_target_positions - begin} tokens at most. Lower max_new_tokens."
            )
        max_length = whisper_max_length(self, torch.tensor(prompts), kwargs.get("max_length") or config.max_length)
        limit = begin + new_tokens if new_tokens else max_length
        texts = self.static_decoder(input_features, prompts, limit, kwargs.get("num_beams") or config.num_beams or 1)
        # Joined on the host, where a new shape costs nothing.
        tensors = [torch.tensor(text, dtype=torch.int64) for text in texts]
        return pad_sequence(tensors, batch_first=True, padding_value=config.pad_token_id).to(input_features.device)

    def _obstacle(self, features: Tensor | None, kwargs: Mapping[str, Any]) -> str | None:
        config = self.generation_config
        if features is None or features.shape[-1] != 2 * self.config.max_source_positions:
            return "anything but one window of input_features"
        if self.training:
            return "training mode"
        if not config.max_length or not isinstance(config.eos_token_id, int) or config.pad_token_id is None:
            return "a generation config that lacks max_length, a pad token or a single end token"
        defaults = generation_defaults(config)
        settings = {
            name: value for name, value in vars(config).items() if name[0] != "_" and value != defaults.get(name)
        }
        settings |= {name: value for name, value in kwargs.items() if value is not None or name not in _OF_BEAMS}
        if (settings.get("num_beams") or 1) > 1 and settings.get("length_penalty") not in (None, 1):
            return "length_penalty"
        for name, value in settings.items():
            understood = name in _UNDERSTOOD and not (name in kwargs and name.endswith(_TOKEN_SETTINGS))
            if not understood and not _changes_nothing(name, value):
                return name
        return None


def _changes_nothing(name: str, value: Any) -> bool:
    if name.endswith(("_threshold", *_TOKEN_SETTINGS)):
        return value is None
    return value is None or (isinstance(value, int | float) and value == _NEUTRAL.get(name, 0))


@cache
def _say_once(reason: str, on_a_card: bool) -> None:
    logger.log(
        logging.WARNING if on_a_card else logging.INFO,
        "With %s, generate uses transformers' loop, which is not static: each token has a new shape.",
        reason,
    )
