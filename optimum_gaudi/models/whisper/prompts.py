"""The tokens that tell Whisper what to do."""

from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ...errors import UsageError

DETECT = -1
"""Stands in a prompt for the language that the model finds likeliest."""


def prompt_for(config: Any, language: str | None, task: str | None, timestamps: bool) -> list[int]:
    """The prompt that stock `generate` would use under the generation `config`."""
    languages, tasks = getattr(config, "lang_to_id", None) or {}, getattr(config, "task_to_id", None) or {}
    language, task = language or getattr(config, "language", None), task or getattr(config, "task", None)
    if (language or task) and not (languages and getattr(config, "is_multilingual", True)):
        raise UsageError("This checkpoint's generation_config.json lists no languages. Name no language and no task.")
    if task not in (None, *tasks):
        raise UsageError(f"Unknown task {task!r}. Choose {' or '.join(tasks)}.")
    forced = {} if language or task else dict(getattr(config, "forced_decoder_ids", None) or ())
    tokens = [config.decoder_start_token_id]
    if languages and forced.get(1) is None:
        tokens.append(DETECT if language is None else _language_token(language, languages))
    if language or task:
        tokens.append(tasks[task or "transcribe"])
    untimed = getattr(config, "no_timestamps_token_id", None)
    if timestamps and untimed is None:
        raise UsageError(
            "This checkpoint's generation_config.json has no no_timestamps_token_id. Copy the base model's."
        )
    tokens += [token for _, token in sorted(forced.items()) if token not in (None, untimed)]
    return tokens if timestamps or untimed is None else [*tokens, untimed]


def _language_token(language: str, languages: dict[str, int]) -> int:
    name = language.lower().strip("<|>")
    if (token := f"<|{TO_LANGUAGE_CODE.get(name, name)}|>") not in languages:
        raise UsageError(
            f"This checkpoint does not know the language {language!r}. Give a name or code, as hindi or hi."
        )
    return languages[token]
