"""The design's promises, for every ported model and head."""

import pickle

import peft
import pytest
import torch
import transformers

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments, adapt_transformers_to_gaudi, restore_transformers
from optimum_gaudi.errors import UsageError
from optimum_gaudi.models.port import ported_modules
from optimum_gaudi.models.registry import PORTS

from ..family import BY_ID, CASES, WITH_LOSS, case_id, without_noise
from ..helpers import RANDOMNESS, assert_close, gradients, tiny_config

every_case = pytest.mark.parametrize("case", CASES, ids=case_id)


def test_every_ported_class_is_a_case():
    """Whisper and the transducers have tests of their own."""
    own = "whisper", "parakeet_tdt", "parakeet_rnnt"
    assert {case.stock_class for case in CASES} == {
        model for name, port in PORTS.items() for model in port.models if name not in own
    }


@every_case
def test_a_padded_batch_equals_stock_on_each_clip_alone(case):
    stock, ours = map(without_noise, case.pair())
    batch, flags = case.batch([5500, 0, 9000, 7300], 10_000), {"output_hidden_states": True}
    together = ours(**batch, **flags)
    alone = {row: stock(**clip, **flags) for row, clip in case.clips(batch)}
    for row, expected in alone.items():
        assert type(expected) in type(together).__mro__ and set(together) == set(expected)
        for name, tensors in expected.items():
            pairs = (
                zip(together[name], tensors, strict=True) if name == "hidden_states" else [(together[name], tensors)]
            )
            for actual, tensor in pairs:
                if tensor.ndim > 1:
                    assert_close(actual[row, : tensor.shape[1]], tensor[0])
    if case.head != "Model":
        expected = case.loss_alone(alone.values())
        assert_close(together.loss, expected)
        together.loss.backward()
        expected.backward()
        reached = gradients(stock)
        assert_close({name: gradients(ours)[name] for name in reached}, reached, 5e-4)
        assert (
            ours.has_idle_parameters()
            or len(gradients(ours)) == len(list(ours.parameters()))
            or case.head == "ForPreTraining"
        )


@every_case
def test_without_exact_padding_it_gives_stocks_results_on_the_padded_batch(case):
    stock, ours = case.pair(exact_padding=False)
    batch = case.batch([9000, 6000])
    batch[case.input_name][batch["attention_mask"] == 0] = 0
    if case.id == "ParakeetForCTC":  # Stock 4.57 takes -100 for a token.
        batch["labels"] = batch["labels"].masked_fill(batch["labels"] < 0, stock.config.pad_token_id)
    actual, expected = list(ours(**batch, return_dict=False)), list(stock(**batch).to_tuple())
    if case.prefix == "Parakeet":  # In stock a frame of padding attends to nothing, which kernels differ on.
        for outputs in (actual, expected):
            at = case.head != "Model"
            outputs[at] = outputs[at].flatten(0, 1)[:-5]
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[] if case.id in ("WavLMForCTC", "ParakeetForCTC") else pytest.mark.slow)
        for case in CASES
    ],
    ids=case_id,
)
def test_it_compiles_as_one_graph(case):
    torch.compiler.reset()
    _, ours = case.pair(**RANDOMNESS)
    batch = {name: tensor for name, tensor in case.batch([9000, 6000]).items() if not name.endswith("indices")}
    results = []
    for model in (torch.compile(ours.train(), backend="eager", fullgraph=True, dynamic=False), ours):
        torch.manual_seed(1)
        results.append(model(**batch)[0])
    assert_close(*results)


@every_case
def test_the_adapter_loads_stocks_files_and_stock_loads_ours(case, tmp_path):
    stock, _ = case.pair()
    batch = next(case.clips(case.batch([9000])))[1]
    stock.save_pretrained(tmp_path / "stock")
    adapt_transformers_to_gaudi()
    ours = case.stock_class.from_pretrained(tmp_path / "stock", attn_implementation="gaudi_fused_sdpa")
    assert type(ours).__module__.startswith("optimum_gaudi") and ours.config._attn_implementation == "gaudi_fused_sdpa"
    assert pickle.loads(pickle.dumps(type(ours))) is type(ours)
    ours.save_pretrained(tmp_path / "ours")
    restore_transformers()
    again, report = case.stock_class.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values()) and again.config.architectures == [case.stock_class.__name__]
    assert_close(again.state_dict(), stock.state_dict(), 0)
    assert_close(ours(**batch)[0], stock(**batch)[0])


@pytest.mark.parametrize("case", WITH_LOSS, ids=case_id)
def test_rows_that_are_too_short_give_no_loss_and_no_nan(case):
    _, ours = case.pair(**RANDOMNESS)
    batch = {name: tensor for name, tensor in case.batch([399, 0], 720).items() if not name.endswith("indices")}
    loss = ours.train()(**batch).loss
    loss.backward()
    assert loss == 0 and all(tensor.isfinite().all() for tensor in gradients(ours).values())


@pytest.mark.parametrize("name", ["Wav2Vec2Model", "WavLMModel", "HubertModel"])
def test_attention_weights_are_stocks(name):
    stock, ours = BY_ID[name].pair(attn_implementation="eager")
    values = torch.randn(2, 4000)
    assert_close(ours(values, output_attentions=True).attentions, stock(values, output_attentions=True).attentions)


@pytest.mark.parametrize("name", ["layer-sum", "wavlm-large", "adapter"])
def test_layerdrop_changes_neither_the_number_of_states_nor_of_frames(name):
    case = BY_ID[name]
    ours, batch = case.pair(layerdrop=0.5, num_hidden_layers=3)[1].train(), case.batch([9000])
    outputs = [ours(**batch, output_hidden_states=True) for _ in range(12)]
    assert len({(len(output.hidden_states), output.logits.shape) for output in outputs}) == 1
    first_dropped = [torch.equal(*output.hidden_states[:2]) for output in outputs]
    assert any(first_dropped) == (case.prefix != "WavLM")


def test_huberts_batch_norm_takes_its_statistics_from_real_frames():
    case = BY_ID["hubert-batch-norm"]
    stock, ours = (model.train() for model in case.pair())
    batch = case.batch([6000, 6000, 0], 9000)
    expected = stock(batch["input_values"][:2, :6000]).logits
    assert_close(ours(**batch).logits[:2, :18], expected)
    ours(**case.batch([0], 9000))
    assert_close(ours.state_dict(), stock.state_dict())


def test_lora_on_wavlm_learns_and_saves_its_head(tmp_path):
    case = BY_ID["WavLMForCTC"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    model, batch = peft.get_peft_model(case.pair()[1], config), case.batch([9000])
    args = GaudiTrainingArguments(
        str(tmp_path), use_cpu=True, bf16=False, max_steps=8, learning_rate=0.05, report_to="none"
    )
    before = model(**batch).loss
    GaudiTrainer(model, args=args, train_dataset=[{name: tensor[0] for name, tensor in batch.items()}]).train()
    assert all(tensor.any() for name, tensor in model.state_dict().items() if "lora_B" in name)
    loaded = peft.PeftModel.from_pretrained(case.pair()[1], tmp_path / "checkpoint-8")
    assert_close(loaded(**batch).loss, model.eval()(**batch).loss)
    assert loaded(**batch).loss < 0.7 * before


def test_a_class_that_does_not_exist_is_refused_on_the_host_and_is_nan_in_the_graph():
    case = BY_ID["Wav2Vec2ForSequenceClassification"]
    ours, batch = case.pair()[1], case.batch([4000]) | {"labels": torch.tensor([3])}
    assert ours(**batch).loss.isnan()
    with pytest.raises(UsageError, match="label 3 is not one of the model's 3 classes"):
        ours.check_batch(batch)


def test_sew_stays_stock():
    adapt_transformers_to_gaudi()
    config = tiny_config(transformers.SEWConfig, conv_kernel=[2] * 7, conv_stride=[2] * 7)
    assert not ported_modules(transformers.SEWModel(config))
