"""A card was measured to get the weight gradient of a strided convolution with one input channel wrong."""

import pytest
import torch
from transformers import SEWForCTC

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments

from ..family import BY_ID, without_noise
from ..helpers import assert_close, examples, gradients, pad_examples, stock_model
from .helpers import UNGRAPHED, best_runner, on_card


@pytest.mark.parametrize("name", [name for name in ("mms", "ParakeetForCTC") if name in BY_ID])
def test_the_first_convolution_gets_stocks_gradient(name):
    stock, ours = map(without_noise, BY_ID[name].pair())
    batch = BY_ID[name].batch([9000, 6100], 9000)
    best_runner(ours)(**on_card(batch)).loss.backward()
    BY_ID[name].loss_alone([stock(**clip) for _, clip in BY_ID[name].clips(batch)]).backward()
    expected = gradients(stock)
    assert any(each.ndim > 2 and each.shape[1] == 1 and each.any() for each in expected.values())
    assert_close({name: gradients(ours)[name] for name in expected}, expected, 1e-3)


def with_lora_on_it():
    peft, model = pytest.importorskip("peft"), stock_model(feat_extract_norm="layer")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["conv_layers.0.conv"], init_lora_weights=False))


def without_a_port():
    return stock_model(SEWForCTC, conv_kernel=[10, 3, 3, 3, 3, 2, 2], conv_stride=[5, 2, 2, 2, 2, 2, 2])


@pytest.mark.parametrize("build", [with_lora_on_it, without_a_port], ids=["lora", "no port"])
def test_the_trainer_covers_such_convolutions_outside_a_port(tmp_path, build):
    options = {"bf16": False, "optim": "sgd", "max_steps": 1, "learning_rate": 0.1, "max_grad_norm": 0}
    options |= {"report_to": "none", "save_strategy": "no", "remove_unused_columns": False}
    models = [build(), build()]
    for model, device in zip(models, ({"use_cpu": True}, UNGRAPHED), strict=True):
        args = GaudiTrainingArguments(str(tmp_path), **options | device)
        GaudiTrainer(model, None, args, pad_examples, examples([6000] * 8)).train()
    with torch.no_grad():
        assert_close(*({name: each.cpu() for name, each in model.named_parameters()} for model in models), 1e-3)
