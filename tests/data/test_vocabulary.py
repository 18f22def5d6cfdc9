import pytest
from transformers import AutoTokenizer

from optimum_gaudi.data.text.vocabulary import LabelEncoder, build_tokenizer

from ..helpers import TOKENS


@pytest.fixture
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


def spelled(encoder, text):
    return "".join(TOKENS[id] for id in encoder.encode(text))


def test_case_follows_the_vocabulary(tokenizer):
    assert set(tokenizer("hello").input_ids) == {tokenizer.unk_token_id}
    assert spelled(LabelEncoder(tokenizer), " hello  You ") == "HELLO|YOU"


def test_unknown_characters_are_reported(tokenizer):
    encoder, text = LabelEncoder(tokenizer, ignored="%"), "It\N{RIGHT SINGLE QUOTATION MARK}s 5%, cafe\u0301-bar."
    assert spelled(encoder, text) == "IT'S|<unk>|CAF<unk>|BAR"
    coverage = encoder.coverage([text])
    assert (coverage.unknown, coverage.dropped_punctuation) == ({"5": 1, "É": 1}, {",": 1, "-": 1, ".": 1})


def test_a_built_vocabulary_spells_its_text_after_saving(tmp_path):
    build_tokenizer(["Größe all!", "дж"], "!", "[PAD]", "[UNK]", "|").save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert (tokenizer.pad_token_id, len(tokenizer)) == (0, 3 + len(set("größeallдж")))
    assert tokenizer.decode(LabelEncoder(tokenizer, "!").encode("ALL größe! Дж"), group_tokens=False) == "all größe дж"
