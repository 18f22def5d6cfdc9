import pytest
import torch

from optimum_gaudi import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments
from optimum_gaudi.backends import select_backend

from ..cli.test_whisper import collate, seq2seq_examples
from ..helpers import assert_close, gradients
from ..whisper import features, whisper_batch, whisper_pair
from .helpers import UNGRAPHED, best_runner, on_card


def test_replays_give_stocks_loss_and_gradients():
    stock, ours = (model.train() for model in whisper_pair())
    runner = best_runner(ours)
    for seed, lengths in enumerate([[9, 9], [3, 0]]):
        batch = whisper_batch(lengths, 9, seed)
        loss, expected = runner(**on_card(batch)).loss, stock(**batch).loss
        assert_close(loss.cpu(), expected)
        loss.backward()
        expected.backward()
    assert_close(gradients(ours), gradients(stock), 1e-3)


def test_replayed_decoding_gives_stocks_tokens():
    stock, ours = whisper_pair()
    ours.to("hpu")
    for seed, options in enumerate([{}, {"language": "de"}, {"num_beams": 2, "max_new_tokens": 9}]):
        audio = features(3, seed)
        assert torch.equal(ours.generate(audio.to("hpu"), **options).cpu(), stock.generate(audio, **options))


@pytest.mark.parametrize("generate", [False, True])
def test_padding_a_callers_batches_changes_neither_loss_nor_predictions(tmp_path, generate):
    dataset, results = seq2seq_examples([9, 2, 35]), []
    devices = ({"use_cpu": True}, {} if select_backend("hpu").lazy else UNGRAPHED)
    options = {"bf16": False, "optim": "sgd", "max_steps": 2, "report_to": "none", "predict_with_generate": generate}
    options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "save_strategy": "no"}
    for model, device in zip(whisper_pair(), devices, strict=True):
        args = GaudiSeq2SeqTrainingArguments(str(tmp_path), **options | device)
        trainer = GaudiSeq2SeqTrainer(model, None, args, collate, dataset)
        results.append((trainer.train().training_loss, trainer.predict(dataset).predictions))
    assert_close(*results, 1e-3)
