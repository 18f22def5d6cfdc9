import pytest
from transformers import default_data_collator

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments
from optimum_gaudi.errors import UsageError

from ..helpers import finetune, logged_losses, stock_model


def test_20_steps_with_accumulation_and_evaluation_give_the_cpus_results(checkpoint, corpus, tmp_path):
    flags = {"max_steps": 20, "logging_steps": 1, "learning_rate": 1e-3, "mask_time_prob": 0, "optim": "adamw_torch"}
    flags |= {
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 3,
        "eval_strategy": "steps",
        "eval_steps": 10,
    }
    cpu, card = (finetune(checkpoint, corpus, tmp_path / device, device, **flags) for device in ("cpu", "hpu"))
    assert logged_losses(tmp_path / "hpu") == pytest.approx(logged_losses(tmp_path / "cpu"), rel=1e-4)
    assert len(logged_losses(tmp_path / "hpu")) == 20
    assert card["eval_loss"] == pytest.approx(cpu["eval_loss"], rel=1e-4)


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
