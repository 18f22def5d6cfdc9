import pytest
import torch
from transformers import SEWForSequenceClassification, Trainer, TrainingArguments, default_data_collator

from optimum_gaudi import GaudiConfig, GaudiTrainer, GaudiTrainingArguments
from optimum_gaudi.backends import CpuBackend, card_is_present
from optimum_gaudi.errors import UsageError

from ..helpers import assert_close, examples, pad_examples, stock_model

QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "bf16": False}
SGD = QUIET | {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0}
without_card = pytest.mark.skipif(card_is_present(), reason="needs a machine without a Gaudi card")


def trained(
    tmp_path,
    dataset,
    trainer=GaudiTrainer,
    arguments=GaudiTrainingArguments,
    model=None,
    collate=pad_examples,
    **options,
):
    args = arguments(str(tmp_path), **SGD | options)
    model = model or stock_model()
    trainer(model=model, args=args, train_dataset=dataset, data_collator=collate).train()
    return model.state_dict()


def test_on_unpadded_clips_it_trains_as_stock_trainer_does(tmp_path):
    dataset, options = examples([4000] * 6), {"per_device_train_batch_size": 2, "num_train_epochs": 2}
    ours = trained(tmp_path, dataset, **options)
    assert_close(ours, trained(tmp_path, dataset, Trainer, TrainingArguments, **options))
    assert not torch.allclose(ours["lm_head.bias"], stock_model().lm_head.bias, atol=1e-3)


def test_accumulating_equal_batches_equals_one_large_batch(tmp_path):
    dataset = examples([4000, 2000, 3000, 1000])
    whole = trained(tmp_path, dataset, per_device_train_batch_size=4, max_steps=1)
    parts = trained(tmp_path, dataset, per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=1)
    assert_close(parts, whole)


def test_a_model_without_a_port_trains_too(tmp_path):
    dataset = [example | {"labels": torch.tensor(1)} for example in examples([4000] * 2)]
    ours, stock = (
        trained(
            tmp_path,
            dataset,
            *kind,
            model=stock_model(SEWForSequenceClassification, conv_kernel=[3] * 7, conv_stride=[2] * 7),
            collate=default_data_collator,
            max_steps=2,
        )
        for kind in [(), (Trainer, TrainingArguments)]
    )
    assert_close(ours, stock)


def test_model_init_is_adapted_and_the_kernels_are_logged_once(tmp_path, caplog):
    args = GaudiTrainingArguments(str(tmp_path), **QUIET, max_steps=3, attn_implementation="gaudi_fused_sdpa")
    dataset = examples([2000, 3000])
    trainer = GaudiTrainer(
        model_init=lambda: stock_model(),
        args=args,
        data_collator=pad_examples,
        train_dataset=dataset,
        eval_dataset=dataset,
    )
    trainer.train()
    trainer.evaluate()
    assert type(trainer.model).__module__.startswith("optimum_gaudi")
    lines = [line for line in caplog.messages if line.startswith("Running on")]
    kernels = "attention: torch SDPA; CTC loss: torch; optimizer: AdamW; clipping: torch"
    assert lines == [f"Running on CPU in float32, no graphs; {kernels}"]


def test_padding_without_a_mask_changes_neither_training_nor_predictions(tmp_path):
    def without_a_mask(rows):
        return {name: tensor for name, tensor in pad_examples(rows).items() if name != "attention_mask"}

    data, results = examples([2000, 6000, 3500, 900]), []
    for collate in (pad_examples, without_a_mask):
        args = GaudiTrainingArguments(str(tmp_path), **SGD, per_device_train_batch_size=4, max_steps=2)
        trainer = GaudiTrainer(stock_model(), None, args, collate, data)
        results.append((trainer.train().training_loss, trainer.predict(data).predictions))
    assert_close(*results, 0)


@pytest.mark.parametrize("native", [False, True])
def test_bf16_is_the_default_only_where_it_is_native(tmp_path, monkeypatch, native):
    monkeypatch.setattr(CpuBackend, "has_native_bf16", lambda _: native)
    assert GaudiTrainingArguments(str(tmp_path), use_cpu=True).bf16 is native
    assert GaudiTrainingArguments(str(tmp_path), use_cpu=True, bf16=not native).bf16 is not native


def test_a_gaudi_config_can_ask_for_autocast_and_is_saved_with_the_model(tmp_path):
    config = GaudiConfig(use_torch_autocast=True, transformers_version="4.55.4")
    config.save_pretrained(tmp_path / "config")
    args = GaudiTrainingArguments(str(tmp_path), **QUIET, max_steps=1, gaudi_config_name=str(tmp_path / "config"))
    trainer, dtypes = GaudiTrainer(stock_model(), args=args, train_dataset=examples([2000])), []
    trainer.model.lm_head.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    trainer.train()
    trainer.save_model()
    assert dtypes == [torch.bfloat16]
    assert GaudiConfig.from_pretrained(tmp_path / "gaudi_config.json") == config != GaudiConfig()
    assert GaudiConfig.from_pretrained(None) == GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "Cannot load"),
        ('{"use_fused_adam": "no"}', "true or false"),
        ('{"autocast_bf16_ops": "mm"}', "list of op"),
    ],
)
def test_a_broken_gaudi_config_is_refused(tmp_path, content, message):
    (tmp_path / "gaudi_config.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        GaudiConfig.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"use_habana": True}, "No Gaudi card", marks=without_card),
        ({"use_habana": True, "use_cpu": True}, "contradict"),
        ({"use_cpu": True, "use_hpu_graphs_for_training": True}, "needs a Gaudi card"),
        ({"attn_implementation": "eager", "flash_attention_recompute": True}, "an option of gaudi_fused_sdpa"),
        ({"max_graphs": 0}, "1 or more"),
    ],
)
def test_contradictory_arguments_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        GaudiTrainingArguments(str(tmp_path), **options)


def test_arguments_in_stock_trainers_position_are_explained(tmp_path):
    with pytest.raises(UsageError, match="GaudiConfig second"):
        GaudiTrainer(stock_model(), GaudiTrainingArguments(str(tmp_path), **QUIET))


def test_one_runs_precision_and_compiler_do_not_reach_the_next(tmp_path):
    def accelerator(**flags):
        args = GaudiTrainingArguments(str(tmp_path), **QUIET | flags)
        state = GaudiTrainer(stock_model(), args=args).accelerator.state
        return state.mixed_precision, state.dynamo_plugin.backend.value

    assert accelerator(bf16=True, torch_compile_backend="aot_eager") == ("bf16", "AOT_EAGER")
    assert accelerator() == ("no", "NO")


def test_resuming_from_the_plain_folder_of_the_model_starts_afresh(tmp_path):
    for name in ("base", "other", "checkpoint-3"):
        stock_model().save_pretrained(tmp_path / name)

    def train(model, checkpoint):
        args = GaudiTrainingArguments(str(tmp_path / "out"), **QUIET, max_steps=2)
        model = type(stock_model()).from_pretrained(tmp_path / model)
        return GaudiTrainer(model, args=args, train_dataset=examples([2000])).train(checkpoint and str(checkpoint))

    assert train("base", tmp_path / "base")[:2] == train("base", None)[:2]
    for model, checkpoint in (("base", "other"), ("checkpoint-3", "checkpoint-3")):
        with pytest.raises(ValueError, match="not a whole training checkpoint"):
            train(model, tmp_path / checkpoint)
