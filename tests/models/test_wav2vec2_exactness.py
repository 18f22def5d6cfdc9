"""A padded batch against stock transformers on each clip alone."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Wav2Vec2Model

from optimum_gaudi import adapt_model

from ..helpers import ARCHITECTURES, assert_close, clips_of, frames_in, gradients, model_pair, random_batch

every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)


def loss_of_clips_alone(stock, batch):
    losses = torch.stack([stock(**clip).loss for clip in clips_of(batch)])
    return losses.mean() if stock.config.ctc_loss_reduction == "mean" else losses.sum()


def assert_exact(stock, ours, batch):
    output = ours.train()(**batch)
    for logits, clip in zip(output.logits, clips_of(batch), strict=True):
        expected = stock.train()(clip["input_values"]).logits[0]
        assert_close(logits[: len(expected)], expected)
    expected = loss_of_clips_alone(stock, batch)
    assert_close(output.loss, expected)
    output.loss.backward()
    expected.backward()
    # The sum grows with the number of tokens, and its rounding errors with it.
    scale = max(1.0, expected.item() / 10)
    assert_close(*({name: grad / scale for name, grad in gradients(model).items()} for model in (ours, stock)))


@every_architecture
@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(400, 9000), min_size=1, max_size=4),
    extra=st.integers(0, 4000),
    reduction=st.sampled_from(["mean", "sum"]),
    attention=st.sampled_from(["eager", "sdpa", "gaudi_fused_sdpa"]),
    frozen=st.booleans(),
)
def test_logits_loss_and_gradients(architecture, lengths, extra, reduction, attention, frozen):
    stock, ours = model_pair(**architecture, ctc_loss_reduction=reduction)
    ours.set_attn_implementation(attention)
    assert ours.config._attn_implementation == attention
    if frozen:
        stock.freeze_feature_encoder()
        ours.freeze_feature_encoder()
    assert_exact(stock, ours, random_batch(lengths, max(lengths) + extra, seed=extra))


@pytest.mark.parametrize(
    "extras", [{"add_adapter": True, "num_adapter_layers": 1, "output_hidden_size": 8}, {"adapter_attn_dim": 4}]
)
def test_convolutional_and_attention_adapters(extras):
    stock, ours = model_pair(**ARCHITECTURES["layer-stable"], **extras)
    assert_exact(stock, ours, random_batch([9000, 5100, 4800], 12_000))


@every_architecture
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_32_training_steps_track_stock(architecture, optimizer):
    stock, ours = (model.train() for model in model_pair(**architecture))
    optimizers = [optimizer(model.parameters(), lr=2e-3) for model in (stock, ours)]
    for step in range(32):
        batch = random_batch([2000 + 97 * step, 5000 - 61 * step], 6000, seed=step)
        losses = loss_of_clips_alone(stock, batch), ours(**batch).loss
        assert_close(losses[1], losses[0], 1e-4 if optimizer is torch.optim.SGD else 1e-3)
        for loss, each in zip(losses, optimizers, strict=True):
            loss.backward()
            each.step()
            each.zero_grad()
    if optimizer is torch.optim.SGD:  # Adam turns rounding noise in a zero gradient into full steps.
        assert_close(ours.state_dict(), stock.state_dict())


@every_architecture
def test_without_a_mask_the_result_is_stocks_on_the_same_tensor(architecture):
    stock, ours = model_pair(**architecture)
    batch = random_batch([6000, 3000]) | {"attention_mask": None}
    assert_close(ours(**batch).to_tuple(), stock(**batch).to_tuple())


@every_architecture
def test_inexact_padding_reproduces_stock_on_a_padded_batch(architecture):
    stock, ours = model_pair(exact_padding=False, add_adapter=True, num_adapter_layers=1, **architecture)
    batch = random_batch([6000, 3000], 7000)
    assert_close(ours(**batch).to_tuple(), stock(**batch).to_tuple())


@every_architecture
def test_hidden_states_and_attentions(architecture):
    stock, ours = model_pair(Wav2Vec2Model, **architecture)
    stock.set_attn_implementation("eager")
    batch = random_batch([3000, 6000])
    asked = {"output_hidden_states": True, "output_attentions": True}
    output, n = ours(batch["input_values"], batch["attention_mask"], **asked), frames_in(3000)
    alone = stock(batch["input_values"][:1, :3000], **asked)
    assert_close(output.extract_features[:1, :n], alone.extract_features)
    assert_close([state[:1, :n] for state in output.hidden_states], list(alone.hidden_states))
    assert_close([weights[:1, :, :n, :n] for weights in output.attentions], list(alone.attentions))


def test_hidden_states_can_be_chosen_by_index():
    _, ours = model_pair()
    values = torch.randn(1, 2000)
    first, middle, last = ours(values, output_hidden_states=[0, -1]).hidden_states
    assert middle is None
    assert_close((first, last), ours(values, output_hidden_states=True).hidden_states[::2])


@pytest.mark.parametrize("with_labels", [False, True])
def test_tuple_outputs(with_labels):
    stock, ours = model_pair(attn_implementation="eager")
    clip = next(clips_of(random_batch([3000])))
    asked = {"output_hidden_states": True, "output_attentions": True, "return_dict": False}
    asked["labels"] = clip["labels"] if with_labels else None
    output = ours(clip["input_values"], **asked)
    assert isinstance(output, tuple)
    assert_close(output, stock(clip["input_values"], **asked))


def test_given_time_masks_replace_frames_as_in_stock():
    stock, ours = model_pair(Wav2Vec2Model, mask_time_prob=0.1)
    values, time_mask = torch.randn(2, 4000), torch.rand(2, frames_in(4000)) < 0.4
    masked = ours(values, mask_time_indices=time_mask).last_hidden_state
    assert_close(masked, stock(values, mask_time_indices=time_mask).last_hidden_state)
    assert (masked - ours(values).last_hidden_state).abs().max() > 0.1


@every_architecture
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_and_changes_no_gradient(architecture, reentrant):
    _, plain = model_pair(**architecture, hidden_dropout=0.2, layerdrop=0.3, mask_time_prob=0.2)
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    checkpointed.wav2vec2.encoder.layers[0].attention.register_forward_hook(lambda *_: calls.append(1))
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        model.train()(**random_batch([6000, 4000])).loss.backward()
    assert len(calls) == 2
    assert_close(gradients(checkpointed), gradients(plain))


def test_a_bf16_model_takes_fp32_audio():
    for architecture in ARCHITECTURES.values():
        stock, _ = model_pair(**architecture)
        values = torch.randn(1, 8000)
        logits = adapt_model(copy.deepcopy(stock)).bfloat16()(values).logits
        assert logits.dtype == torch.bfloat16
        assert (logits - stock(values).logits).abs().mean() < 0.05
