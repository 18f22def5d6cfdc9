import pytest
from transformers import default_data_collator

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments
from optimum_gaudi.errors import UsageError

from ..helpers import assert_close, examples, finetune, logged_losses, pad_examples, stock_model
from .helpers import UNGRAPHED


@pytest.mark.parametrize("execution", [{}, UNGRAPHED], ids=["graphs or compiled", "neither"])
def test_20_steps_with_accumulation_and_evaluation_give_the_cpus_results(checkpoint, corpus, tmp_path, execution):
    flags = {"max_steps": 20, "logging_steps": 1, "learning_rate": 1e-3, "mask_time_prob": 0, "optim": "adamw_torch"}
    flags |= {
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 3,
        "eval_strategy": "steps",
        "eval_steps": 10,
    }
    cpu, card = (
        finetune(checkpoint, corpus, tmp_path / device, device, **flags | execution) for device in ("cpu", "hpu")
    )
    assert logged_losses(tmp_path / "hpu") == pytest.approx(logged_losses(tmp_path / "cpu"), rel=1e-4)
    assert len(logged_losses(tmp_path / "hpu")) == 20
    assert card["eval_loss"] == pytest.approx(cpu["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("with_mask", [True, False])
def test_padding_a_callers_batches_changes_neither_losses_nor_predictions(tmp_path, with_mask):
    def collate(rows):
        return {name: tensor for name, tensor in pad_examples(rows).items() if with_mask or name != "attention_mask"}

    dataset, results = examples([3000, 5000, 4100, 900, 2000]), []
    options = {"optim": "sgd", "learning_rate": 0.02, "bf16": False, "report_to": "none", "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 2}
    # Without a mask, results on both devices are stock's on the collator's tensor.
    for model, on_cpu in zip((stock_model(), stock_model()), (True, False), strict=True):
        args = GaudiTrainingArguments(str(tmp_path), use_cpu=on_cpu, **options | ({} if with_mask else UNGRAPHED))
        trainer = GaudiTrainer(model, None, args, collate, dataset)
        loss, output = trainer.train().training_loss, trainer.predict(dataset)
        results.append((loss, output.metrics["test_loss"], output.predictions, output.label_ids))
    assert_close(*results, 3e-4)


def test_a_bad_label_id_is_refused_before_the_card_sees_it(tmp_path):
    model, args = stock_model(), GaudiTrainingArguments(str(tmp_path), report_to="none")
    dataset = [{"input_values": [0.1] * 2000, "attention_mask": [1] * 2000, "labels": [3, 32]}]
    trainer = GaudiTrainer(model, args=args, train_dataset=dataset, data_collator=default_data_collator)
    with pytest.raises(UsageError, match="Label id 32 is outside"):
        trainer.train()


def test_flags_that_contradict_the_mode_get_the_remedy(tmp_path, backend):
    lazy_flags = [
        {"use_lazy_mode": True},
        {"use_hpu_graphs_for_training": True},
        {"use_hpu_graphs_for_inference": True},
    ]
    for flags in [{"use_lazy_mode": False}, {"torch_compile": True}] if backend.lazy else lazy_flags:
        with pytest.raises(UsageError, match=f"Start with PT_HPU_LAZY_MODE={int(not backend.lazy)}"):
            GaudiTrainingArguments(str(tmp_path), **flags)
