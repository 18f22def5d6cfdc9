"""Frames as a model would give them, without the model."""

import json

import numpy as np
from transformers import Wav2Vec2CTCTokenizer

from optimum_gaudi.inference.pipelines.ctc.stitching import Frames

# A trigram model, as IRSTLM spaces it, whose sentence marks are in no vocabulary.
ARPA = """
\\data\\
ngram  1=   7
ngram  2=   4
ngram  3=   2

\\1-grams:
-99\t<s>\t-0.3
-1.1\t</s>
-1.0\t<unk>
-0.6\tA\t-0.2
-0.9\tAB\t-0.4
-0.8\tB\t-0.1
-1.3\tBAA

\\2-grams:
-0.2\t<s> A\t-0.25
-0.3\tA B\t-0.15
-0.5\tB </s>
-0.7\tAB A

\\3-grams:
-0.05\t<s> A B
-0.1\tA B </s>

\\end\\
"""


def tokenizer_of(tokens, folder):
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    return Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), pad_token="_")


def frames_of(logits):
    scores = (logits - np.logaddexp.reduce(logits, 1, keepdims=True)).astype(np.float32)
    choices = np.argsort(-scores, 1, kind="stable")[:, :16]
    scores = np.take_along_axis(scores, choices, 1)
    return Frames(choices[:, 0], np.exp(scores[:, 0]), choices, scores)


def spoken(heard, tokens):
    """One frame per character. The blank is the second choice."""
    logits = np.random.default_rng(0).uniform(0, 1, (len(heard), len(tokens)))
    logits[:, 0] += 5
    logits[np.arange(len(heard)), [tokens.index(token) for token in heard]] = 14
    return frames_of(logits)
