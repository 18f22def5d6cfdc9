"""A vocabulary of subwords, with a tokenizer that knows nothing of CTC."""

import itertools
import math

import numpy as np
import pytest

from optimum_gaudi.data.text.spelling import Spelling
from optimum_gaudi.data.text.vocabulary import LabelEncoder
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.inference.pipelines.align.aligner import Aligner
from optimum_gaudi.inference.pipelines.ctc.decoding import Emissions, GreedyDecoder
from optimum_gaudi.inference.pipelines.ctc.search import beam, scorer
from optimum_gaudi.inference.pipelines.ctc.search.lexicon import Lexicon

from ..conformers import SUBWORDS, subword_tokenizer
from ..inference.ctc.frames import ARPA, frames_of
from ..inference.ctc.test_search import log10_of


def heard(tokens):
    logits = np.zeros((len(tokens := tokens.replace("_", "<pad>").split()), len(SUBWORDS)))
    logits[:, -1] = 5
    logits[np.arange(len(tokens)), list(map(SUBWORDS.index, tokens))] = 14
    return frames_of(logits)


def test_labels_are_the_tokenizers_in_its_own_case_and_unknown_characters_are_named():
    encoder = LabelEncoder(subword_tokenizer())
    assert [SUBWORDS[id] for id in encoder.encode("Cab, DAB-ba é")] == "▁cab ▁d ab ▁ b a ▁ <unk>".split()  # noqa: SIM905
    coverage = encoder.coverage(["cab éé x."])
    assert (coverage.unknown, coverage.dropped_punctuation) == ({"é": 2, "x": 1}, {".": 1})
    assert coverage.unknown_share == 3 / 10


def test_words_begin_where_the_tokenizer_writes_a_space():
    result = GreedyDecoder(subword_tokenizer(), 1)(heard("_ ▁cab ▁cab _ ▁d ab _ ab ▁ _ b a _"), 13)
    assert result.text == "cab dabab ba"
    assert [word[:3] for word in result.words] == [("cab", 1, 3), ("dabab", 4, 8), ("ba", 10, 12)]


def test_alignment_places_subwords_and_numerals():
    frames = heard("_ _ ▁cab _ _ _ ▁a c _ _ _ ▁d ab _ _")
    words = Aligner(Spelling(subword_tokenizer()), 1)(Utterance("a", "a", "Cab 12 dab!"), Emissions(frames, 15)).words
    assert [(round(each.start), round(each.end), round(each.confidence)) for each in words] == [
        (2, 3, 1),
        (6, 8, 0),
        (11, 13, 1),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_a_wide_beam_finds_the_likeliest_of_all_texts(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(beam, "BEAM_MARGIN", math.inf)
    (tmp_path / "lm").write_text(ARPA)
    spelling, used = Spelling(subword_tokenizer()), [SUBWORDS.index(each) for each in ("<pad>", "▁", "b", "▁a", "ab")]
    logits = np.full((5, len(SUBWORDS)), -99.0)
    logits[:, used] = np.random.default_rng(seed).normal(0, 1, (5, 5))

    texts = {}
    for path in itertools.product(used, repeat=5):
        written = "".join(SUBWORDS[id] for id, _ in itertools.groupby(path)).replace("<pad>", "")
        words = tuple(written.replace("▁", " ").split())
        score = logits[np.arange(5), path].sum() + 0.7 * math.log(10) * log10_of(words) + 1.5 * len(words)
        texts.setdefault(words, {})[path] = math.exp(score)
    paths = max(texts.values(), key=lambda weights: sum(weights.values()))

    search = beam.Beam(scorer.Scorer(spelling, Lexicon(tmp_path / "lm", spelling, None), [], 0.7, 1.5), 1000)
    found = np.concatenate([search.add(frames_of(logits)).ids, search.finish().ids])
    assert tuple(found) == max(paths, key=paths.get)
