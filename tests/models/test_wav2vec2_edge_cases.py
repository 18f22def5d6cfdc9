"""Inputs on which stock transformers crashes or is silently wrong."""

import pytest
import torch
from transformers import AutoTokenizer, Wav2Vec2Model

from ..helpers import ARCHITECTURES, RANDOMNESS, assert_close, frames_in, gradients, model_pair, random_batch


def test_one_second_padded_to_four_equals_that_second_alone():
    stock, ours = model_pair(Wav2Vec2Model)
    clip = torch.randn(1, 16_000)
    padded, mask = torch.nn.functional.pad(clip, (0, 48_000)), (torch.arange(64_000) < 16_000)[None].long()
    alone = stock(clip).last_hidden_state
    assert (stock(padded, mask).last_hidden_state[:, :49] - alone).abs().max() > 0.01
    assert_close(ours(padded, mask).last_hidden_state[:, :49], alone)


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_nan_in_the_padding_reaches_nothing(architecture):
    _, ours = model_pair(**architecture)
    batch = random_batch([3000, 5000])
    poisoned = batch | {"input_values": batch["input_values"].masked_fill(batch["attention_mask"] == 0, torch.nan)}
    assert_close(ours(**poisoned).to_tuple(), ours(**batch).to_tuple())


def test_a_short_clips_transcript_does_not_grow_beside_a_long_one(checkpoint):
    stock, ours = model_pair()
    batch, decode = random_batch([16_000, 64_000]), AutoTokenizer.from_pretrained(checkpoint).decode
    alone = decode(stock(batch["input_values"][:1, :16_000]).logits[0].argmax(-1))
    assert decode(ours(**batch).logits[0].argmax(-1)) == alone != ""


def test_a_clip_shorter_than_a_mask_span_trains_unmasked():
    stock, ours = model_pair(mask_time_prob=0.5)
    batch = random_batch([2400])
    assert_close(ours.train()(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize("samples", [0, 1, 399])
def test_a_clip_shorter_than_a_frame_gives_only_the_blank(samples):
    _, ours = model_pair(pad_token_id=3)
    assert ours(torch.randn(1, samples)).logits.argmax(-1).tolist() == [[3]]


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
@pytest.mark.parametrize("samples", [0, 9, 10, 399])
def test_a_row_without_frames_has_no_loss_and_no_gradient(architecture, samples):
    stock, ours = (model.train() for model in model_pair(**architecture))
    batch = random_batch([4000, samples])
    batch["labels"][1, 0] = 7
    losses = ours(**batch).loss, stock(batch["input_values"][:1], labels=batch["labels"][:1]).loss
    assert_close(*losses)
    sum(losses).backward()
    assert_close(gradients(ours), gradients(stock))


def test_a_bf16_mask_is_counted_in_integers():
    _, ours = model_pair()
    batch = random_batch([200_300], 210_000)
    output = ours(**batch | {"attention_mask": batch["attention_mask"].bfloat16()})
    is_padding = (output.logits[0, :, 1:] == -100).all(-1)
    assert (~is_padding).sum() == frames_in(200_300) == 625
    assert_close(output.loss, ours(**batch).loss)


def test_output_shapes_do_not_depend_on_layerdrop():
    _, ours = model_pair(Wav2Vec2Model, **RANDOMNESS | {"layerdrop": 0.5}, add_adapter=True)
    outputs = [ours.train()(torch.randn(1, 16_000), output_hidden_states=True) for _ in range(10)]
    assert {(len(output.hidden_states), output.last_hidden_state.shape[1]) for output in outputs} == {(3, 7)}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_values": torch.zeros(800)}, r"\[batch, samples\]"),
        ({"input_values": torch.zeros(1, 800), "attention_mask": torch.ones(1, 2)}, "per audio sample"),
        ({"input_values": torch.zeros(1, 800), "labels": torch.tensor([[32]])}, "Label id 32 is outside"),
        ({"input_values": torch.zeros(1, 800), "mask_time_indices": torch.ones(1, 2)}, "mask_time_prob > 0"),
    ],
)
def test_bad_input_is_named(inputs, message):
    with pytest.raises(ValueError, match=message):
        model_pair()[1](**inputs)
