"""What reaches the optimizer: the weight of each clip, and nothing that is not finite."""

import copy
import math

import pytest
import torch
from transformers import TrainerCallback, Wav2Vec2CTCTokenizer

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments
from optimum_gaudi.errors import UsageError

from ..helpers import assert_close, examples, pad_examples, stock_model
from .test_trainer import QUIET, trained

LENGTHS = [4000, 2000, 3000, 1000, 2500]


def one_sgd_step_by_stock(dataset, reduction):
    model = stock_model(ctc_loss_reduction=reduction)
    losses = torch.stack([model(**{name: tensor[None] for name, tensor in clip.items()}).loss for clip in dataset])
    getattr(losses, reduction)().backward()
    return {name: parameter - 0.05 * parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("rows", "accumulated"), [(5, 1), (1, 5), (2, 3), (4, 2), (3, 8)])
def test_the_update_depends_on_the_clips_alone(tmp_path, reduction, rows, accumulated):
    dataset, model = examples(LENGTHS), stock_model(ctc_loss_reduction=reduction)
    options = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulated, "max_steps": 1}
    assert_close(trained(tmp_path, dataset, model=model, **options), one_sgd_step_by_stock(dataset, reduction), 1e-5)


def test_a_row_without_frames_does_not_count(tmp_path):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 1}
    dataset = examples([*LENGTHS, 100])
    assert_close(trained(tmp_path, dataset, **options), one_sgd_step_by_stock(dataset[:5], "mean"), 1e-5)


class Snapshots(TrainerCallback):
    def __init__(self):
        self.taken = []

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        self.taken.append(copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"])))


def spoiled_trainer(tmp_path, fault, is_bad, **options):
    """Trains on one clip, which has `fault` in the steps that `is_bad` picks."""

    def collate(rows):
        batch = pad_examples(rows)
        if is_bad(trainer.state.global_step) and fault == "audio":
            batch["input_values"][0, 5] = math.nan
        if is_bad(trainer.state.global_step) and fault == "text":
            batch["attention_mask"][:, 1040:], batch["labels"] = 0, torch.tensor([[3, 3, 3]])
        return batch

    model = stock_model()
    if fault == "gradient":
        model.lm_head.bias.register_hook(lambda grad: grad * math.inf if is_bad(trainer.state.global_step) else grad)
    args = GaudiTrainingArguments(str(tmp_path), **QUIET | {"logging_steps": 1, "learning_rate": 1e-2} | options)
    trainer = GaudiTrainer(model, None, args, collate, examples([4000]))
    return trainer


@pytest.mark.parametrize("fault", ["audio", "text", "gradient"])
def test_an_optimizer_that_takes_found_inf_skips_a_bad_step_exactly(tmp_path, fault):
    trainer = spoiled_trainer(tmp_path, fault, lambda step: step == 1, max_steps=3, optim="adamw_torch_fused")
    trainer.add_callback(snapshots := Snapshots())
    output = trainer.train()
    first, skipped, last = snapshots.taken
    assert_close(skipped, first, 0)
    assert not torch.equal(last[0]["lm_head.bias"], first[0]["lm_head.bias"])
    rows = trainer.state.log_history
    assert [row["nonfinite_steps"] for row in rows] == [0, 1, 1, 1]
    assert math.isnan(rows[1]["loss"])
    assert output.training_loss == pytest.approx((rows[0]["loss"] + rows[2]["loss"]) / 2)


@pytest.mark.parametrize("fault", ["audio", "gradient"])
def test_any_other_optimizer_sees_gradients_of_zero(tmp_path, fault):
    trainer = spoiled_trainer(tmp_path, fault, lambda step: step == 1, max_steps=2, optim="adamw_torch")
    trainer.add_callback(snapshots := Snapshots())
    trainer.train()
    (_, before), (weights, after) = snapshots.taken
    assert all(tensor.isfinite().all() for tensor in weights.values())
    for index, moments in before.items():
        assert_close(after[index]["exp_avg"], 0.9 * moments["exp_avg"], 1e-7)
        assert_close(after[index]["exp_avg_sq"], 0.999 * moments["exp_avg_sq"], 1e-7)


@pytest.mark.parametrize(
    ("fault", "cause"), [("audio", "loss was NaN"), ("text", "does not fit its audio"), ("gradient", "its gradients")]
)
def test_a_run_stops_with_the_cause_when_bad_steps_persist(tmp_path, fault, cause):
    trainer = spoiled_trainer(tmp_path, fault, lambda step: step >= 2, max_steps=50)
    with pytest.raises(UsageError, match=f"10 of 12 steps were not finite.*{cause}"):
        trainer.train()


def test_rare_bad_steps_are_borne_but_a_run_with_no_good_one_fails(tmp_path):
    trainer = spoiled_trainer(tmp_path, "text", lambda step: step % 6 == 0, max_steps=66, logging_steps=1000)
    assert trainer.train().metrics["nonfinite_steps"] == 11
    with pytest.raises(UsageError, match="2 of 2 steps"):
        spoiled_trainer(tmp_path, "text", lambda step: True, max_steps=2).train()


def test_the_head_trains_alone_at_first(tmp_path):
    options = {"max_steps": 3, "head_only_steps": 2, "weight_decay": 0.1}
    trainer, start = spoiled_trainer(tmp_path, None, lambda step: False, **options), stock_model().state_dict()
    trainer.add_callback(snapshots := Snapshots())
    trainer.train()
    moved = [{name for name in start if not torch.equal(start[name], now[name])} for now, _ in snapshots.taken]
    assert moved[0] == moved[1] == {"lm_head.weight", "lm_head.bias"}
    assert "wav2vec2.encoder.layers.0.attention.q_proj.weight" in moved[2]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"vocab_size": 5, "pad_token_id": 0}, "blank at 0 in its config but at 4"),
        ({"vocab_size": 3, "pad_token_id": 4}, "3 classes, but its tokenizer needs 5"),
        ({"vocab_size": 5, "pad_token_id": 4}, None),
    ],
)
def test_a_head_that_disagrees_with_a_vocabulary_whose_blank_is_last_is_refused(tmp_path, config, message):
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "|": 2, "[UNK]": 3, "[PAD]": 4}')
    tokenizer = Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"), unk_token="[UNK]", pad_token="[PAD]")
    model, args = stock_model(), GaudiTrainingArguments(str(tmp_path), **QUIET)
    model.config.update(config)
    if message is None:
        assert GaudiTrainer(model, args=args, processing_class=tokenizer).model is model
    else:
        with pytest.raises(UsageError, match=message):
            GaudiTrainer(model, args=args, processing_class=tokenizer)
