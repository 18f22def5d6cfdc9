"""What each model and recipe asks of the card, counted."""

import pytest
import torch
from simulated_gaudi.card import watch
from simulated_gaudi.settings import is_lazy

from ...cli.test_other_recipes import classify, pretrain
from ...family import BY_ID, CASES, WITH_CTC, case_id
from ...hardware.helpers import UNGRAPHED, on_card
from ...helpers import RANDOMNESS

TROUBLE = ("host_read", "host_draw", "mask_write", "fallback", "uncaptured")


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_forward_and_backward_under_autocast_never_touch_the_host(case):
    model = case.pair(**RANDOMNESS)[1].train().to("hpu")
    batch = on_card({name: tensor for name, tensor in case.batch([9000, 6000]).items() if not name.endswith("indices")})
    with watch() as step:
        with torch.autocast("hpu", torch.bfloat16):
            first = model(**batch)[0]
        first.sum().backward()
    assert not any(step[name] for name in TROUBLE)
    assert (step["FusedSDPA"] == 0) == (case.learns_a_position_bias)


@pytest.mark.parametrize("case", [case for case in WITH_CTC if case.learns_a_position_bias], ids=case_id)
def test_the_fused_kernel_serves_wherever_a_position_bias_needs_no_gradient(case):
    with watch() as run, torch.no_grad():
        case.pair()[1].to("hpu")(**on_card(case.batch([9000, 6000])))
    assert run["FusedSDPA"] == 2


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", ["hubert-batch-norm", "conformer-rotary"])
def test_batch_norm_stays_on_the_card_in_bf16(name, training, masked):
    case = BY_ID[name]
    stock, ours = (model.train(training) for model in case.pair())
    batch = {name: case.batch([9000, 9000])[name] for name in ["input_values", "attention_mask"][: 1 + masked]}
    with watch() as run, torch.no_grad():
        logits = ours.to("hpu", torch.bfloat16)(**on_card(batch)).logits
    assert run["fallback"] == 0
    expected = stock(**batch).logits
    assert (logits.cpu() - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("recipe", ["classify", "pretrain"])
def test_the_recipes_steps_never_touch_the_host(checkpoint, corpus, tmp_path, steps, recipe, caplog):
    flags = {"device": "hpu", "bf16": True, "max_steps": 4, "save_strategy": "no"} | ({} if is_lazy() else UNGRAPHED)
    run = classify if recipe == "classify" else pretrain
    assert run(checkpoint, corpus, tmp_path, **flags)["eval_loss"] > 0
    assert not any(step[name] for step in steps for name in (*TROUBLE, "capture"))
    assert "after warm-up" not in caplog.text and not any(step["recipe"] for step in steps[2:])
