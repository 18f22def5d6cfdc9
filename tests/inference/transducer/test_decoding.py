"""Tiny transducers through the engine."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from optimum_gaudi import Transcriber
from optimum_gaudi.errors import UsageError
from optimum_gaudi.inference.pipelines.transducer import phrases

from ...transducers import BLANK, KINDS, Stock, needs_transducers, steps_of, write_transducer

pytestmark = needs_transducers
AUDIO = [np.random.default_rng(n).normal(0, 0.1, n).astype("f") for n in (50_000, 2777, 21_000, 16_000, 9000, 33_333)]


def load(folder, **options):
    return Transcriber.from_pretrained(folder, device="cpu", **{"dtype": "float32"} | options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_transducer(tmp_path_factory.mktemp("tdt"))


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_batched_tokens_and_durations_are_stocks_on_each_clip_alone(kind, batch_size, tmp_path, monkeypatch):
    stock = Stock(write_transducer(tmp_path, kind, max_symbols_per_step=99 if kind == "TDT" else 4), kind)
    expected = list(map(stock.steps, AUDIO))
    assert len({token for steps in expected for token, _ in steps}) > 3 and BLANK in dict(expected[0])
    assert steps_of(transcriber := load(tmp_path, batch_size=batch_size), AUDIO, monkeypatch) == expected
    assert transcriber(AUDIO, vad=False) == list(map(stock, AUDIO))


@pytest.mark.parametrize("kind", KINDS)
def test_a_frame_gets_no_more_tokens_than_the_limit(kind, tmp_path, monkeypatch):
    """This TDT knows no duration but 0, and stock would never leave its first frame."""
    own = {"durations": [0]} if kind == "TDT" else {}
    model = write_transducer(tmp_path, kind, blank_bias=-99, max_symbols_per_step=3, **own)
    (steps,) = steps_of(load(model), AUDIO[3:4], monkeypatch)
    assert [advance for _, advance in steps] == [0, 0, 1] * 13


def test_a_duration_is_its_value_and_not_its_index(tmp_path, monkeypatch):
    (steps,) = steps_of(load(write_transducer(tmp_path, durations=[3, 7])), AUDIO[:1], monkeypatch)
    assert {advance for _, advance in steps} <= {3, 7} and 39 <= sum(advance for _, advance in steps) < 46


def test_words_and_segments_spell_the_text_in_the_order_of_their_times(model):
    result = load(model, window_seconds=2).transcribe(np.concatenate(AUDIO))
    assert len(result.words) > 5 and len(result.segments) > 3
    assert " ".join(word.word for word in result.words) == " ".join(x.text for x in result.segments)
    assert result.text == " ".join(x.text for x in result.segments)
    times = [0, *(time for word in result.words for time in word[1:3]), result.duration + 0.001]
    assert all(a <= b + 0.001 for a, b in pairwise(times)) and all(0 < word.confidence <= 1 for word in result.words)


def test_digital_silence_around_a_clip_only_moves_its_times(model):
    padded = np.concatenate([np.zeros(8000, "f"), AUDIO[0], np.zeros(4000, "f")])
    plain, moved = (transcriber := load(model)).transcribe([AUDIO[0], padded])
    assert moved.text == plain.text != transcriber(padded, vad=False)
    assert [word.start for word in moved.words] == pytest.approx([word.start + 0.5 for word in plain.words], abs=0.04)


@pytest.mark.parametrize("vad", [True, False])
def test_clips_without_a_frame_or_a_voice_give_no_text(model, vad):
    results = load(model, vad=vad).transcribe([np.zeros(0), AUDIO[0][:100], AUDIO[0], *[np.zeros(99_000)] * vad])
    assert [bool(each.text) for each in results] == [False, False, True, *[False] * vad]
    assert not vad or results[-1].skipped == results[-1].duration


@pytest.mark.slow
def test_a_model_on_each_core_gives_the_same_words(model):
    clips = [np.roll(AUDIO[n % 6], n) for n in range(40)]
    one, two = (load(model, batch_size=2, workers=n, hotwords="dab").transcribe(clips) for n in (0, 2))
    assert [[word[:3] for word in each.words] for each in one] == [[word[:3] for word in x.words] for x in two]


def test_in_int8_a_clip_has_one_text_whatever_its_neighbours_and_their_order(model):
    transcriber = load(model, dtype="int8")
    assert transcriber(AUDIO[::-1]) == [load(model, dtype="int8")(each) for each in AUDIO[::-1]]


def boosted(stock, waveform, hotwords):
    """The rule for hotwords on strings, with stock's modules. It tries every token at every step."""
    model, tokenizer, steps = stock.model, stock.processor.tokenizer, []
    encoded = model.get_audio_features(**stock.processor(waveform, sampling_rate=16_000))
    written = [token.replace("▁", " ") for token in tokenizer.convert_ids_to_tokens(range(BLANK))]
    frame, tokens, matched = 0, [BLANK], ""
    while frame < encoded.attention_mask.sum():
        logits = model.joint(model.decoder(torch.tensor([tokens]))[0, -1], encoded.pooler_output[0, frame])
        token, advance = int(logits[: BLANK + 1].argmax()), int(logits[BLANK + 1 :].argmax())
        if token != BLANK:
            choices = [(float(logits[id]), "", id) for id in range(BLANK)]
            for before, (id, text) in ((before, x) for before in {"", matched} for x in enumerate(written)):
                if any(f" {each}".startswith(before + text) for each in hotwords):
                    choices.append((float(logits[id]) + phrases._bonus(before, before + text) / 100, before + text, id))
            _, matched, token = max(choices)
            tokens.append(token)
        steps.append((token, advance := max(advance, token == BLANK)))
        frame += advance
    return steps


@torch.no_grad()
def test_each_call_has_its_own_hotwords_which_follow_the_rule_on_letters(model, monkeypatch):
    stock, transcriber, found = Stock(model), load(model, batch_size=1), []
    # More lists than there are tables, and then the first again.
    for hotwords in (["cabd"], ["dab", "dd ab"], ["abc"], ["ddc", "cc"], ["dda"], ["abab"], ["cabd"], []):
        found.append(steps_of(transcriber, AUDIO[::2], monkeypatch, hotwords=hotwords))
        assert found[-1] == [boosted(stock, each, hotwords) for each in AUDIO[::2]]
    assert len(set(map(str, found))) > 4


def test_requests_in_one_batch_keep_their_own_hotwords(model):
    transcriber, lists = load(model, batch_size=4), [["cabd"], [], ["dab", "dd ab"], ["abc"]]
    expected = [transcriber(AUDIO[0], hotwords=each) for each in lists]
    running = [transcriber.transcribe_many([AUDIO[0]] * 6, hotwords=each) for each in lists]
    assert len(set(expected)) > 2
    assert [[x.text for x in row] for row in zip(*running, strict=True)] == [expected] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "de"}, "--language does not apply to a transducer"),
        ({"languages": ["de"]}, "--languages does not"),
        ({"prompt": "a"}, "--prompt does not"),
        ({"temperature": 0.5}, "--temperature does not"),
        ({"lm": "auto"}, "--lm does not"),
        ({"beam_size": 2}, "--beam_size does not"),
        ({"task": "translate"}, "cannot translate"),
        ({"hotwords": "abz"}, "cannot spell the hotword 'abz'"),
        ({"hotwords": ["".join(x) for x in np.random.default_rng(0).choice([*"abcd"], (3000, 99))]}, "too many"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_option_that_it_cannot_honour_is_refused_by_name(model, options, message):
    with pytest.raises(UsageError, match=message):
        load(model, **options)


def test_a_list_with_more_arcs_than_the_table_holds_is_refused(model, monkeypatch):
    monkeypatch.setattr(phrases, "MOST_ARCS", phrases.MOST_ARCS_OF_A_NODE + 5)
    with pytest.raises(UsageError, match="too many"):
        load(model, hotwords="abcdabcd")
