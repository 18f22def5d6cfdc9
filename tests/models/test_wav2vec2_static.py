"""The model as one graph: what a tracer sees, and what a replay of the trace does."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import Wav2Vec2Model

from ..helpers import ARCHITECTURES, RANDOMNESS, assert_close, clips_of, gradients, model_pair, random_batch


@pytest.mark.parametrize("name", ["group-post", pytest.param("layer-stable", marks=pytest.mark.slow)])
def test_forward_with_labels_compiles_as_one_graph_with_the_same_gradients(name):
    torch.compiler.reset()
    _, ours = model_pair(**ARCHITECTURES[name], **RANDOMNESS)
    ours.set_attn_implementation("gaudi_fused_sdpa")
    compiled = torch.compile(ours.train(), backend="aot_eager", fullgraph=True, dynamic=False)
    for lengths in ([6000, 3000], [0, 4500]):
        results = []
        for model in (compiled, ours):
            torch.manual_seed(1)
            ours.zero_grad()
            loss = model(**random_batch(lengths, 6000, label_width=8)).loss
            loss.backward()
            results.append((loss, gradients(ours)))
        assert_close(*results)


def test_a_trace_obeys_new_lengths_and_labels():
    stock, ours = model_pair()
    traced = make_fx(lambda batch: ours(**batch).loss)(random_batch([6000, 6000], label_width=8))
    batch = random_batch([1500, 4100], 6000, seed=1, label_width=8)
    assert_close(traced(batch), sum(stock(**clip).loss for clip in clips_of(batch)) / 2)


def replayed_states(times, **randomness):
    _, ours = model_pair(Wav2Vec2Model, num_hidden_layers=4, **randomness)
    values = torch.randn(1, 16_000)
    traced = make_fx(lambda values: ours.train()(values, output_hidden_states=True).hidden_states)(values)
    return [traced(values) for _ in range(times)]


@pytest.mark.parametrize("masking", [{"mask_time_prob": 0.5}, {"mask_feature_prob": 0.5, "mask_feature_length": 1}])
def test_each_replay_draws_a_fresh_mask(masking):
    assert len({states[0].sum().item() for states in replayed_states(10, **masking)}) == 10


def test_each_replay_drops_layers_afresh_and_at_the_configured_rate():
    dropped = torch.tensor(
        [[torch.equal(states[i], states[i + 1]) for i in range(4)] for states in replayed_states(150, layerdrop=0.3)]
    )
    assert len(dropped.unique(dim=0)) > 8
    assert dropped.float().mean() == pytest.approx(0.3, abs=0.06)


def test_feature_masks_zero_whole_channels():
    _, ours = model_pair(Wav2Vec2Model, mask_feature_prob=0.5, mask_feature_length=4)
    seen = []
    ours.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] == 0))
    ours.train()(torch.randn(3, 4000))
    assert torch.equal(seen[0].any(1), seen[0].all(1))
    assert all(5 <= channels <= 8 for channels in seen[0].all(1).sum(-1))
