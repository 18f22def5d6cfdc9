"""CTC vocabularies of subwords, which are those of the tokenizers library. Most have no CTC decoding of their own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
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


def writer_of(tokenizer: Any) -> Callable[[Sequence[int]], str]:
    """`text_of`, for ids in which no two neighbours are alike. wav2vec2's tokenizer is slow, so it gets one token."""
    if type(tokenizer).__name__ != "Wav2Vec2CTCTokenizer":
        return partial(text_of, tokenizer)
    special = {tokenizer.word_delimiter_token: tokenizer.replace_word_delimiter_char, tokenizer.pad_token: ""}
    tokens = {id: tokenizer.convert_ids_to_tokens(id) for id in tokenizer.get_vocab().values()}
    return partial(_joined, tokenizer, {id: special.get(token, token) for id, token in tokens.items()})


def _joined(tokenizer: Any, pieces: Mapping[int, str], ids: Sequence[int]) -> str:
    try:
        text = tokenizer.convert_tokens_to_string(["".join(map(pieces.__getitem__, ids)) + " "])["text"]
    except KeyError:  # The head has more outputs than the vocabulary has tokens.
        return text_of(tokenizer, ids)
    return tokenizer.clean_up_tokenization(text) if tokenizer.clean_up_tokenization_spaces else text
