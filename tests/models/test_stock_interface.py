"""What a program may rely on in a stock model, it may rely on in the adapted one."""

import inspect

import pytest
import torch
import transformers

from optimum_gaudi import adapt_model, adapt_transformers_to_gaudi
from optimum_gaudi.models.port import PortedModel
from optimum_gaudi.models.registry import PORTS

from ..family import CASES, WITH_CTC
from ..helpers import random_batch, tiny_config

MODELS = [pair for port in PORTS.values() for pair in port.replacements.items() if issubclass(pair[1], PortedModel)]


@pytest.mark.parametrize(("stock", "ours"), MODELS, ids=lambda kind: kind.__name__)
def test_forward_names_all_that_stock_names(stock, ours):
    parameters = inspect.signature(stock.forward).parameters.values()
    named = {each.name for each in parameters if each.kind != each.VAR_KEYWORD}
    assert named | {"output_attentions", "output_hidden_states"} <= inspect.signature(ours.forward).parameters.keys()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_a_model_that_is_built_in_bf16_runs(case):
    kind = case.stock_class
    config = tiny_config(kind.config_class, **case.config)
    torch.set_default_dtype(torch.bfloat16)  # What from_config does with its dtype.
    try:
        model = adapt_model(kind(config)).eval()
    finally:
        torch.set_default_dtype(torch.float32)
    batch = case.batch([8000, 6000])
    assert model(batch[case.input_name].bfloat16(), batch["attention_mask"])[0].dtype == torch.bfloat16


def test_pretraining_from_a_config_in_bf16_has_a_loss_and_gradients():
    adapt_transformers_to_gaudi()
    config = tiny_config(mask_time_prob=0.5, mask_time_length=2, num_negatives=3)
    model = transformers.AutoModelForPreTraining.from_config(config, torch_dtype=torch.bfloat16).train()
    model(random_batch([8000])["input_values"].bfloat16()).loss.backward()
    assert model.quantizer.codevectors.grad.abs().sum() > 0


@pytest.mark.parametrize("case", [case for case in WITH_CTC if case.prefix != "Parakeet"], ids=lambda case: case.id)
def test_a_mask_embedding_is_drawn_only_where_the_checkpoint_lacks_it(case, tmp_path):
    case.pair(mask_time_prob=0.0)[0].save_pretrained(tmp_path / "without")
    (saved := case.pair(mask_time_prob=0.1)[0]).save_pretrained(tmp_path / "with", state_dict=_but_a_bias(saved))
    adapt_transformers_to_gaudi()
    drawn, loaded = (
        case.stock_class.from_pretrained(tmp_path / name, mask_time_prob=0.1).base_model.masked_spec_embed
        for name in ("without", "with")
    )
    assert 0 <= drawn.min() < 0.5 < drawn.max() < 1
    assert torch.equal(loaded, saved.base_model.masked_spec_embed)


def _but_a_bias(model):
    return {name: each for name, each in model.state_dict().items() if not name.endswith("projection.bias")}
