"""The tokens that tell Whisper what to do."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ...compat import make_explicit
from ...errors import UsageError, some_of
from ...log import logger

DETECT = -1
"""Stands in a prompt for the language that the model finds likeliest."""
_ENGLISH_ONLY_VOCABULARY = 51_864
_WHISPERS_CODES = {"jv": "jw", "nb": "no", "fil": "tl", "iw": "he", "cmn": "zh"}
_TASKS = ("translate", "transcribe")
_NEVER_WRITTEN = (*_TASKS, "startoftranscript", "startoflm", "startofprev", "nospeech", "nocaptions")


def take_ids_from(tokenizer: Any, model: Any) -> None:
    """Give the generation config each special id as the tokenizer has it. Fine-tunes often come without that file."""
    config, size = model.generation_config, model.config.vocab_size
    ids = {token[2:-2]: id for token, id in tokenizer.get_added_vocab().items() if token.startswith("<|") and id < size}
    if not {"startoftranscript", "notimestamps", "endoftext"} <= ids.keys():
        return
    settings: dict[str, Any] = {
        "decoder_start_token_id": ids["startoftranscript"],
        "no_timestamps_token_id": ids["notimestamps"],
    }
    is_multilingual = getattr(config, "is_multilingual", size != _ENGLISH_ONLY_VOCABULARY)
    if is_multilingual and ids.keys() >= set(_TASKS) and (codes := [code for code in ids if code in LANGUAGES]):
        settings["lang_to_id"] = (getattr(config, "lang_to_id", None) or {}) | {f"<|{c}|>": ids[c] for c in codes}
        settings["task_to_id"] = {task: ids[task] for task in _TASKS}
    if not isinstance(config.eos_token_id, list):
        settings["eos_token_id"] = ids["endoftext"]
    if wrong := [name for name, value in settings.items() if getattr(config, name, None) not in (None, value)]:
        logger.warning(
            "The generation config and the tokenizer differ in %s. The tokenizer is followed.", some_of(wrong)
        )
    if getattr(config, "no_timestamps_token_id", None) is None:
        logger.info("The checkpoint has no whole generation_config.json, so the special ids are the tokenizer's.")
        settings |= _lacking_settings(config, tokenizer, ids, "lang_to_id" in settings)
        settings["max_length"] = model.config.max_target_positions
        make_explicit(config)
    elif "task_to_id" in settings and (wrong or not getattr(config, "lang_to_id", None)):
        settings["forced_decoder_ids"] = [[1, None], [2, ids["transcribe"]]]
    for name, value in settings.items():
        setattr(config, name, value)


def _lacking_settings(config: Any, tokenizer: Any, ids: dict[str, int], is_multilingual: bool) -> dict[str, Any]:
    usual: dict[str, Any] = {
        "pad_token_id": ids["endoftext"],
        "prev_sot_token_id": ids.get("startofprev"),
        "suppress_tokens": [ids[name] for name in _NEVER_WRITTEN if name in ids],
        "max_initial_timestamp_index": 50,
    }
    if is_multilingual and not getattr(config, "forced_decoder_ids", None):
        usual |= {"language": tokenizer.language, "task": tokenizer.task or "transcribe"}
    lacking = {name: value for name, value in usual.items() if not getattr(config, name, None)}
    return lacking | {"is_multilingual": is_multilingual}


def prompt_for(config: Any, language: str | None, task: str | None, timestamps: bool) -> list[int]:
    """The prompt that stock `generate` would use under the generation `config`."""
    languages, tasks = getattr(config, "lang_to_id", None) or {}, getattr(config, "task_to_id", None) or {}
    language, task = language or getattr(config, "language", None), task or getattr(config, "task", None)
    if (language or task) and not takes_a_language(config):
        raise UsageError("This checkpoint's generation_config.json lists no languages. Name no language and no task.")
    if task not in (None, *tasks):
        raise UsageError(f"Unknown task {task!r}. Choose {' or '.join(tasks)}.")
    forced = {} if language or task else dict(getattr(config, "forced_decoder_ids", None) or ())
    tokens = [config.decoder_start_token_id]
    if language and not (code := code_of(language, config)):
        raise UsageError(
            f"This checkpoint does not know the language {language!r}. Give a name or code, as hindi or hi."
        )
    if languages and forced.get(1) is None:
        tokens.append(languages[f"<|{code}|>"] if language else DETECT)
    if language or task:
        tokens.append(tasks[task or "transcribe"])
    untimed = getattr(config, "no_timestamps_token_id", None)
    if timestamps and untimed is None:
        raise UsageError(
            "This checkpoint's generation_config.json has no no_timestamps_token_id. Copy the base model's."
        )
    tokens += [token for _, token in sorted(forced.items()) if token not in (None, untimed)]
    return tokens if timestamps or untimed is None else [*tokens, untimed]


def context_for(
    model: Any, tokenizer: Any, hotwords: Sequence[str], prompt: str, warnings: list[str] | None = None
) -> tuple[int, ...]:
    """What stands before the start token, as if it had just been said.

    What does not fit is refused. Given a list for `warnings`, the first hotwords and the prompt's end are kept instead.
    """

    def report(cause: str, remedy: str, instead: str) -> None:
        if warnings is None:
            raise UsageError(f"{cause}. {remedy}.")
        warnings.append(f"{cause}, so {instead}.")

    def tokens_of(text: str) -> list[int]:
        text = f" {text}".encode(errors="replace").decode()  # Text that spells a special token stays text.
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return tokenizer.encode(text, **options) if text.strip() else []

    if not (hotwords or prompt.strip()):
        return ()
    if (start := tokenizer.get_added_vocab().get("<|startofprev|>")) is None:
        report(
            "This checkpoint's tokenizer has no <|startofprev|>",
            "Give no --prompt and no --hotwords",
            "no hint was used",
        )
        return ()
    most = model.config.max_target_positions // 2 - 1
    # Cut first, to be quick: no token has 100 characters.
    names = tokens_of(f"{', '.join(hotwords)}."[: most * 100]) if hotwords else []
    said = tokens_of(" ".join(prompt.split())[-most * 100 :])
    if (surplus := len(names) + len(said) - most) > 0:
        cause = f"The prompt and the hotwords have more than the {most} tokens that Whisper takes"
        report(
            cause,
            "Shorten them",
            "the prompt's start was left out" if len(names) <= most else "only the first hotwords were used",
        )
        names, said = names[:most], said[surplus:]
    return (start, *names, *said)


def untimed_token(tokenizer: Any) -> int | None:
    return tokenizer.get_added_vocab().get("<|notimestamps|>")


def no_speech_token(tokenizer: Any) -> int | None:
    added = tokenizer.get_added_vocab()
    return added.get("<|nospeech|>", added.get("<|nocaptions|>"))


def takes_a_language(config: Any) -> bool:
    return bool(getattr(config, "lang_to_id", None)) and getattr(config, "is_multilingual", True)


def code_of_name(language: str) -> str:
    """Whisper's code for a language's English name or other code. Anything else stays as it is."""
    return _WHISPERS_CODES.get(language.lower()) or TO_LANGUAGE_CODE.get(language.lower(), language)


def code_of(language: str, config: Any) -> str | None:
    """Of a name, a code or a locale such as pt-BR, if the checkpoint knows it."""
    name = language.lower().strip("<|>")
    codes = map(code_of_name, (name, re.split("[-_]", name)[0]))
    known = config.lang_to_id if takes_a_language(config) else ["<|en|>"]
    return next((code for code in codes if f"<|{code}|>" in known), None)


def name_of_code(code: str) -> str:
    return LANGUAGES.get(code, code)


def codes_of_rows(languages: Iterable[str | None], config: Any, given: str | None) -> dict[str | None, str]:
    """For each language in a corpus's rows, the code that those rows are prompted with. A `given` one wins."""
    codes = {language: code_of(language, config) for language in sorted(filter(None, set(languages)))}
    if given is not None:
        if others := [language for language, code in codes.items() if code != code_of(given, config)]:
            logger.warning("The language %s is used for every clip, also for those in %s.", given, some_of(others))
        return {}
    if unknown := [language for language, code in codes.items() if code is None]:
        logger.warning("This checkpoint does not know %s, so those rows count as naming no language.", some_of(unknown))
    return {language: code for language, code in codes.items() if code and takes_a_language(config)}
