import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices, _sample_negative_indices

from optimum_gaudi.errors import UsageError
from optimum_gaudi.ops import sample_negative_indices

from ..family import BY_ID
from ..helpers import assert_close, gradients
from ..ops.test_spans import same_distribution

CASE = BY_ID["Wav2Vec2ForPreTraining"]


@pytest.mark.parametrize("temperature", [2, 0.5])
def test_on_the_same_masks_negatives_and_noise_it_trains_as_stock_does(temperature):
    batch, results = CASE.batch([8000, 8000]), []
    del batch["attention_mask"]
    for model in CASE.pair(diversity_loss_weight=0.1):
        model.set_gumbel_temperature(temperature)
        model.train().quantizer.register_forward_pre_hook(lambda *_: torch.manual_seed(3) and None)
        output = model(**batch)
        output.loss.backward()
        results.append((dict(output), gradients(model)))
    assert_close(*results, 1e-3)


def test_the_diversity_loss_is_stocks_whatever_the_padding_and_filler():
    stock, ours = CASE.pair(diversity_loss_weight=0.1)
    padded = CASE.batch([6000, 6000, 0], 9000)
    clips = [clip for _, clip in CASE.clips(padded)]
    tight = {name: torch.cat([clip[name] for clip in clips]) for name in clips[0]}
    tight["sampled_negative_indices"][1] += 18
    padded["mask_time_indices"][:, 18:] = True  # A careless collator.
    for name in ("diversity_loss", "codevector_perplexity", "loss"):
        assert_close(ours(**padded)[name], stock(**tight)[name])
    soft = [ours.train()(**batch).diversity_loss for batch in (padded, tight)]
    assert_close(*soft)


def test_a_row_shorter_than_a_span_adds_no_loss_and_padding_is_never_masked():
    _, ours = CASE.pair(mask_time_length=10, mask_time_prob=0.65)
    batch, masks = CASE.batch([16_000, 1680], 20_000), []
    ours.wav2vec2.register_forward_pre_hook(
        lambda _, __, given: masks.append(given["mask_time_indices"]), with_kwargs=True
    )
    for _ in range(10):
        output = ours.train()(batch["input_values"], batch["attention_mask"], output_statistics=True)
        assert output.loss.isfinite() and output.masked_frames == masks[-1][0, :49].sum() == masks[-1].sum() >= 10
    assert len(torch.stack(masks).unique(dim=0)) == 10
    assert ours.eval()(batch["input_values"]).loss is None and ours(batch["input_values"], return_loss=True).loss > 0


def test_stocks_numpy_helpers_still_serve_a_collator():
    stock, ours = CASE.pair()
    frames = int(ours._get_feat_extract_output_lengths(8000))
    real = ours._get_feature_vector_attention_mask(frames, torch.ones(2, 8000, dtype=torch.long))
    mask = _compute_mask_indices((2, frames), 0.5, 2, attention_mask=real)
    negatives = _sample_negative_indices((2, frames), 5, mask)
    batch = {"mask_time_indices": torch.tensor(mask).long(), "sampled_negative_indices": torch.tensor(negatives)}
    values = torch.randn(2, 8000)
    assert_close(ours(values, **batch).loss, stock(values, **batch).loss)
    batch["sampled_negative_indices"][0] += frames
    assert ours(values, **batch).loss.isnan()
    with pytest.raises(UsageError, match="another clip"):
        ours.check_batch(batch)


def test_the_temperature_anneals_in_a_replayed_trace():
    quantizer, features = CASE.pair()[1].train().quantizer, torch.randn(1, 9, 12, requires_grad=True)

    def gradient(features):
        return torch.autograd.grad(quantizer(features)[0].square().sum(), features)[0]

    def seeded(function):
        torch.manual_seed(1)
        return function(features)

    traced, hot = make_fx(gradient)(features), seeded(gradient)
    quantizer.temperature = 0.5
    assert_close(seeded(traced), seeded(gradient))
    assert not torch.allclose(seeded(traced), hot)


def test_negatives_have_stocks_distribution_and_wrong_samplers_do_not():
    mask = np.zeros((2, 14), bool)
    mask[0, [1, 2, 3, 7, 8, 13]], mask[1, [0, 5]] = True, True
    theirs, ours = (
        _sample_negative_indices((2, 14), 3000, mask),
        sample_negative_indices((2, 14), 3000, torch.tensor(mask)),
    )
    assert ours.dtype == torch.int32 and (ours.numpy()[~mask] == theirs[~mask]).all()

    def matches(sample):
        return all(same_distribution(*rows) for rows in zip(sample[mask], theirs[mask], strict=True))

    assert matches(ours.numpy())
    assert not (ours.numpy()[mask] == np.flatnonzero(mask)[:, None]).any()
    with_itself = ours.numpy().copy()
    with_itself[0] = np.random.choice(np.flatnonzero(mask[0]), (14, 3000))
    never_the_last = np.where(ours.numpy() == 13, 8, ours.numpy())
    assert not matches(with_itself) and not matches(never_the_last)


def test_rows_with_one_or_no_masked_frame_stay_in_bounds():
    mask = torch.tensor([[False, True, False], [False] * 3])
    assert sample_negative_indices((2, 3), 1, mask).flatten().tolist() == [0, 1, 0, 3, 3, 3]
    assert set(sample_negative_indices((1, 3), 50)[0, 1].tolist()) == {0, 2}
