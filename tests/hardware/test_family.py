import pytest
import torch

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments
from optimum_gaudi.backends import select_backend

from ..family import BY_ID, WITH_LOSS, case_id, without_noise
from ..helpers import assert_close, gradients
from .helpers import UNGRAPHED, best_runner, on_card

# Compiling takes seconds for each model, so in eager mode the others run uncompiled.
COMPILED = ("WavLMForXVector", "Wav2Vec2ForPreTraining")


@pytest.mark.parametrize("case", WITH_LOSS, ids=case_id)
def test_a_replay_gives_stocks_loss_and_gradients_for_new_lengths(case):
    stock, ours = map(without_noise, case.pair())
    runner = best_runner(ours, **{} if case.id in COMPILED else {"compiled": False})
    for seed, lengths in enumerate([[9000, 9000], [6100, 0]]):
        batch = case.batch(lengths, 9000, seed)
        loss, expected = (
            runner(**on_card(batch)).loss,
            case.loss_alone([stock(**clip) for _, clip in case.clips(batch)]),
        )
        assert_close(loss.cpu(), expected)
        loss.backward()
        expected.backward()
    assert_close({name: gradients(ours)[name] for name in gradients(stock)}, gradients(stock), 1e-3)


def test_replays_draw_fresh_negatives_and_follow_the_temperature():
    case = BY_ID["Wav2Vec2ForPreTraining"]
    ours, batch = case.pair()[1].train(), on_card(case.batch([9000, 7000]))
    runner = best_runner(ours, compiled=False)
    del batch["sampled_negative_indices"]
    assert len({runner(**batch).loss.item() for _ in range(5)}) == 5
    state, results = torch.hpu.get_rng_state(), []
    for model, temperature in ((runner, 2), (runner, 0.5), (ours, 0.5)):
        ours.zero_grad()
        ours.set_gumbel_temperature(temperature)
        torch.hpu.set_rng_state(state)
        model(**batch).loss.backward()
        results.append(gradients(ours)["quantizer.weight_proj.weight"])
    assert_close(results[1], results[2])
    assert not torch.allclose(results[0], results[1], atol=1e-3)


def test_gumbel_noise_has_the_right_moments():
    noise = select_backend("hpu").kernels.gumbel_noise(torch.empty(200_000, device="hpu")).cpu()
    assert (noise.mean(), noise.var()) == pytest.approx((0.5772, 1.6449), abs=0.03)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForAudioFrameClassification", "ForXVector"])
def test_padding_a_callers_batches_changes_no_heads_results(tmp_path, head):
    case, results = BY_ID[f"Wav2Vec2{head}"], []
    batches = [case.batch([6000, 5000]), case.batch([7000])]
    devices = ({"use_cpu": True}, {} if select_backend("hpu").lazy else UNGRAPHED)
    for model, device in zip(case.pair(), devices, strict=True):
        options = {"bf16": False, "optim": "sgd", "max_steps": 1, "gradient_accumulation_steps": 2, "report_to": "none"}
        sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "eval_do_concat_batches": False}
        args = GaudiTrainingArguments(str(tmp_path), remove_unused_columns=False, **options | sizes | device)
        trainer = GaudiTrainer(model, None, args, lambda rows: dict(rows[0]), batches)
        results.append((trainer.train().training_loss, trainer.predict(batches).predictions))
    assert_close(*results)
