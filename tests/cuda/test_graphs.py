"""Models on a GPU against stock transformers on the CPU. A shape's first call is plain, and later ones replay."""

import pytest
import torch

from optimum_gaudi.backends import select_backend
from optimum_gaudi.backends.cuda import long_conv
from optimum_gaudi.errors import UsageError
from optimum_gaudi.execution.decoding import StaticDecoder
from optimum_gaudi.execution.plan import ExecutionPlan
from optimum_gaudi.execution.runner import Runner

from ..family import WITH_LOSS, case_id, without_noise
from ..helpers import assert_close, gradients, model_pair, random_batch
from ..whisper import features, whisper_batch, whisper_pair


def on_gpu(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


def graphed(model, **options):
    return Runner(
        model.cuda(), ExecutionPlan(select_backend("cuda"), training_graphs=True, inference_graphs=True, **options)
    )


@pytest.mark.parametrize("case", WITH_LOSS, ids=case_id)
def test_shapes_in_turn_give_stocks_loss_and_accumulated_gradients(case, replays):
    stock, ours = map(without_noise, case.pair())
    runner = graphed(ours)
    for seed, lengths in enumerate([[9000, 9000], [7000, 6000], [9000, 0], [7000, 6500], [9000, 6100]]):
        batch = case.batch(lengths, lengths[0], seed)
        loss = runner(**on_gpu(batch)).loss
        expected = case.loss_alone([stock(**clip) for _, clip in case.clips(batch)])
        assert_close(loss.cpu(), expected)
        loss.backward()
        expected.backward()
    assert_close({name: gradients(ours)[name] for name in gradients(stock)}, gradients(stock), 1e-3)
    assert (len(replays), len(set(replays))) == (6, 4)


def test_gradients_that_start_from_none_are_not_the_graphs_own_buffers():
    stock, ours = (model.train() for model in model_pair(num_conv_pos_embeddings=128))
    runner = graphed(ours)
    runner(**on_gpu(random_batch([6000]))).loss.backward()
    ours.zero_grad()
    for batch in (random_batch([6000], seed=seed) for seed in (1, 2)):
        runner(**on_gpu(batch)).loss.backward()
        stock(**batch).loss.backward()
    assert_close(gradients(ours), gradients(stock), 1e-3)


@pytest.mark.parametrize("bf16", [False, True])
def test_replays_draw_fresh_masks_and_drop_other_layers(bf16):
    _, ours = model_pair(mask_time_prob=0.5, mask_time_length=2, layerdrop=0.5)
    runner, batch, states = graphed(ours.train(), bf16_autocast=bf16), on_gpu(random_batch([16_000, 12_000])), []
    for _ in range(16):
        output = runner(**batch, output_hidden_states=True)
        output.loss.backward()
        states.append(output.hidden_states)
    assert len({replay[0].sum().item() for replay in states}) == 16
    assert len({(torch.equal(*replay[:2]), torch.equal(*replay[1:])) for replay in states[1:]}) > 2


def test_the_position_convolution_is_a_matmul_in_a_capture_too(monkeypatch, replays):
    calls, conv1d = [], long_conv.conv1d
    monkeypatch.setattr(long_conv, "conv1d", lambda *args: (calls.append(1), conv1d(*args))[1])
    runner = graphed(model_pair(num_conv_pos_embeddings=128)[1].train(), bf16_autocast=True)
    for _ in range(3):
        runner(**on_gpu(random_batch([6000]))).loss.backward()
    assert (len(calls), len(replays)) == (2, 4)


def test_a_backward_pass_whose_activations_are_gone_is_refused():
    runner, batch = graphed(model_pair()[1].train()), on_gpu(random_batch([6000]))
    runner(**batch).loss.backward()
    with pytest.raises(UsageError, match="one forward pass for one backward pass"):
        (runner(**batch).loss + runner(**batch).loss).backward()


@torch.no_grad()
def test_inference_follows_weights_that_change_or_move_under_an_enclosing_autocast():
    (stock, ours), batch = model_pair(), random_batch([6000])
    runner, old = graphed(ours, bf16_autocast=True), []
    for moves in (False, False, False, True, False):
        if moves:
            old.append(ours.lm_head.weight.data)
            ours.lm_head.weight.data = old[0].clone()
        for model in (stock, ours):
            model.lm_head.weight.neg_()
        expected = stock(**batch).logits
        with torch.autocast("cuda", torch.bfloat16):
            assert (runner(**on_gpu(batch)).logits.cpu() - expected).norm() < 0.2 * expected.norm()


def test_whisper_trains_and_decodes_as_stock_does(replays):
    stock, ours = (model.train() for model in whisper_pair())
    runner = graphed(ours)
    for seed, lengths in enumerate([[9, 9], [3, 0], [5, 9]]):
        batch = whisper_batch(lengths, 9, seed)
        runner(**on_gpu(batch)).loss.backward()
        stock(**batch).loss.backward()
    assert_close(gradients(ours), gradients(stock), 1e-3)
    for with_graphs in (False, True):
        ours.static_decoder = StaticDecoder(runner) if with_graphs else None
        replays.clear()
        for audio in (features(3, seed) for seed in range(3)):
            assert torch.equal(ours.eval().generate(audio.cuda()).cpu(), stock.eval().generate(audio))
        assert len(set(replays)) == (4 if with_graphs else 0)
