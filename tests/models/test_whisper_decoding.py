"""The slots of the static decoder, against stock transformers on each window alone."""

from collections import Counter
from functools import partial

import pytest
import torch

from optimum_gaudi.backends import select_backend
from optimum_gaudi.execution.decoding import Batch
from optimum_gaudi.execution.plan import ExecutionPlan
from optimum_gaudi.execution.runner import Runner
from optimum_gaudi.execution.stepping import Counts
from optimum_gaudi.models.whisper.decoding.alignment import affinity
from optimum_gaudi.models.whisper.decoding.sampling import Sampler, seed_state
from optimum_gaudi.models.whisper.decoding.search import Request
from optimum_gaudi.models.whisper.prompts import prompt_for

from ..helpers import assert_close
from ..whisper import END, FIRST_TIMESTAMP, IDS, features, whisper_pair, without_padding

CONTEXTS = [(), (IDS["startofprev"], 7, 8), (IDS["startofprev"], *range(20, 35))]
GERMAN = [END + 1, IDS["de"], IDS["transcribe"], IDS["notimestamps"]]


def batch_for(model, slots, beams=1):
    return Batch(Runner(model, ExecutionPlan(select_backend("cpu"))), slots, beams, Counts(), IDS["nospeech"])


def decoded(batch, audio, requests):
    """Each request with its language filled in, and what was written."""
    results = {}

    def task(row, slot):
        slot.encode(audio[row : row + 1])
        request = requests[row]._replace(prompt=slot.with_language(requests[row].prompt))
        results[row] = request, (yield request)

    batch.complete([partial(task, row) for row in range(len(audio))])
    return [results[row] for row in range(len(audio))]


@pytest.mark.parametrize("beams", [1, 3])
def test_12_windows_through_3_slots_get_stocks_timestamps_and_languages(beams):
    (stock, ours), audio = whisper_pair(untimed=False), features(12)
    request = Request(prompt_for(ours.generation_config, None, None, True), 40, timestamps=True)
    results = decoded(batch := batch_for(ours, 3, beams), audio, [request] * 12)
    expected = stock.generate(audio, return_timestamps=True, force_unique_generate_call=True, num_beams=beams)
    assert [request.prompt + written.tokens for request, written in results] == without_padding(expected)
    assert len({request.prompt[1] for request, _ in results}) > 1
    assert sum(token >= FIRST_TIMESTAMP for _, written in results for token in written.tokens) > 2 * 12
    steps = [written.steps for _, written in results]
    assert batch.counts.steps < sum(max(steps[first : first + 3]) for first in range(0, 12, 3))


@pytest.mark.parametrize("beams", [1, 3])
def test_contexts_of_any_length_side_by_side_give_stocks_tokens_and_figures(beams):
    (stock, ours), audio = whisper_pair(), features(6)
    requests = [Request(GERMAN, 40, context=context) for context in CONTEXTS * 2]
    for clip, (request, written) in zip(audio, decoded(batch_for(ours, 4, beams), audio, requests), strict=True):
        context = {"prompt_ids": torch.tensor(request.context)} if request.context else {}
        assert [written.tokens] == without_padding(
            stock.generate(clip[None], language="de", num_beams=beams, **context)
        )
        tokens = torch.tensor([*request.context, *GERMAN, *written.tokens, *[END] * (not written.is_full)])
        logits = stock(clip[None], decoder_input_ids=tokens[None, :-1]).logits[0].detach()
        silent = logits[len(request.context)].softmax(0)[IDS["nospeech"]].item()
        assert written.no_speech_prob == pytest.approx(silent, rel=1e-2)
        begin, config = len(request.context) + 3, stock.generation_config
        logits[:, config.suppress_tokens] = logits[begin, config.begin_suppress_tokens] = -torch.inf
        expected = logits.log_softmax(1).gather(1, tokens[1:, None])[begin:].mean().item()
        assert written.avg_logprob == pytest.approx(expected, abs=1e-3)


def test_a_sample_depends_on_its_seed_and_not_on_its_slot_its_neighbours_or_torchs_generator():
    ours, audio = whisper_pair()[1], features(1).expand(6, -1, -1)
    requests = [Request(GERMAN, 40, temperature=(row > 0) * 1.5, seed=row * 987_654_321) for row in range(6)]
    state = torch.get_rng_state()
    alone = [written.tokens for _, written in decoded(batch_for(ours, 1), audio, requests)]
    together = [written.tokens for _, written in decoded(batch_for(ours, 4), audio, requests[::-1])]
    with_beams = [written.tokens for _, written in decoded(batch_for(ours, 2, beams=3), audio, requests)]
    assert alone == together[::-1] and alone[1:] == with_beams[1:] and len(set(map(tuple, alone))) == 6
    assert torch.equal(state, torch.get_rng_state())
    assert not {token for tokens in alone for token in tokens} & set(ours.generation_config.suppress_tokens)


def test_draws_follow_the_tempered_distribution():
    scores, sampler = torch.tensor([0.0, -1e9, -1, -0.3, -1e9]).expand(20, -1), Sampler(torch.device("cpu"))
    state = torch.tensor([seed_state(row * 987_654_321) for row in range(20)], dtype=torch.int32)
    draws = Counter(torch.cat([sampler(scores, torch.tensor(0.5), state) for _ in range(300)]).flatten().tolist())
    assert_close(torch.tensor([draws[token] / 6000 for token in range(5)]), (2 * scores[0]).softmax(0), 0.015)
    assert set(draws) == {0, 2, 3}


def test_affinities_and_probabilities_are_those_of_stocks_attention_whatever_the_padding():
    (stock, ours), audio, text, found = whisper_pair(attn_implementation="eager"), features(1), [9, 70, 8, 33, 5], []

    def task(slot):
        slot.encode(audio)
        found.extend(slot.align(GERMAN, text, 30, True))
        assert torch.equal(slot.align(GERMAN, text, 30, False)[1], found[1])
        yield from ()

    batch_for(ours, 2).complete([task])
    output = stock(audio, decoder_input_ids=torch.tensor([GERMAN + text]), output_attentions=True)
    heads = torch.stack([output.cross_attentions[0][0, 1], output.cross_attentions[1][0, 0]]).detach()
    weights = heads[..., :30] / heads[..., :30].sum(-1, keepdim=True)
    standard = (weights - weights.mean(1, keepdim=True)) / weights.std(1, correction=0, keepdim=True)
    expected = standard.unfold(2, 7, 1).median(-1).values.mean(0)
    assert_close(found[1][:, 3:-3], expected[3:], 1e-3)
    assert_close(found[0], output.logits[0, 3:-1, :END].softmax(1)[range(5), text].detach())
    padded = torch.cat([heads.log(), torch.randn(2, 4, 50)], 1)
    assert_close(affinity(padded, torch.arange(13) < 9, torch.arange(50) < 30)[:9, 3:27], expected, 1e-3)
