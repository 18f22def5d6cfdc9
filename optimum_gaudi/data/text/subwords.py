"""CTC vocabularies of subwords, which are those of the tokenizers library. Most have no CTC decoding of their own."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any


def has_subwords(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "backend_tokenizer")


def written_by(tokenizer: Any, token: str) -> str:
    """In the middle of a text, so with a space before it if it begins a word."""
    return tokenizer.convert_tokens_to_string(["a", token])[1:]


def subwords_of(tokenizer: Any, text: str) -> list[str]:
    """With the characters themselves in the place of an unknown token."""
    found = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    spans = zip(found.tokens, found.ids, found.offsets, strict=True)
    unknown = tokenizer.unk_token_id
    return [piece for token, id, (a, b) in spans for piece in (text[a:b].strip() if id == unknown else [token])]


def text_of(tokenizer: Any, ids: Iterable[int], are_frames: bool = True) -> str:
    """For any CTC vocabulary. Among frames, a token that is repeated counts once."""
    if not has_subwords(tokenizer):
        return tokenizer.decode(ids, group_tokens=are_frames)
    blank, ids = tokenizer.pad_token_id, (id for id, _ in groupby(ids)) if are_frames else ids
    return tokenizer.backend_tokenizer.decode([id for id in ids if id != blank], skip_special_tokens=False).strip()
