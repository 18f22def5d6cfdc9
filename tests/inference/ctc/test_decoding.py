import json

import numpy as np
import pytest
from transformers import Wav2Vec2CTCTokenizer

from optimum_gaudi.inference.pipelines.ctc.decoding import GreedyDecoder
from optimum_gaudi.inference.pipelines.ctc.stitching import Frames


@pytest.mark.parametrize(
    ("heard", "words"),
    [
        ("|aa_ab||_|b|", [("aab", 1, 6), ("b", 10, 11)]),
        ("日日本|ab", [("日", 0, 2), ("本", 2, 3), ("ab", 4, 6)]),
        ("__|", []),
    ],
)
def test_each_word_has_its_spelling_and_frames(tmp_path, heard, words):
    tokens = "_|ab日本"
    (tmp_path / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    decode = GreedyDecoder(Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"), pad_token="_"), 1.0)
    transcript = decode(Frames(np.array([tokens.index(token) for token in heard]), np.ones(len(heard))), len(heard))
    assert [(word.word, word.start, word.end) for word in transcript.words] == words
