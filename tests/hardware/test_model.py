import pytest
import torch
from transformers import Wav2Vec2ForCTC

from optimum_gaudi import Transcriber, adapt_model, adapt_transformers_to_gaudi
from optimum_gaudi.ops import compute_mask_indices, ctc_loss

from ..helpers import (
    ARCHITECTURES,
    RANDOMNESS,
    assert_close,
    gradients,
    model_pair,
    random_batch,
    read_all,
    stock_transcripts,
)
from .helpers import assert_replays_equal_stock, best_runner, on_card


@pytest.mark.parametrize("name", ["group-post", "layer-stable"])
def test_replays_give_stocks_loss_and_accumulated_gradients_for_new_lengths(name):
    assert_replays_equal_stock(**ARCHITECTURES[name])


def test_the_convolutional_adapter_runs_under_autocast():
    stock, ours = model_pair(add_adapter=True, num_adapter_layers=1)
    batch = random_batch([8000])
    loss = best_runner(ours.train(), bf16_autocast=True, compiled=False)(**on_card(batch)).loss
    loss.backward()
    assert_close(loss.cpu(), stock(**batch).loss, 0.05)


def test_replays_draw_fresh_masks_and_drop_other_layers():
    _, ours = model_pair(mask_time_prob=0.5, mask_time_length=2, layerdrop=0.5)
    runner, batch = best_runner(ours.train()), on_card(random_batch([16_000, 12_000]))
    states = [runner(**batch, output_hidden_states=True).hidden_states for _ in range(16)]
    states = [[state.detach().cpu() for state in replay] for replay in states]
    assert len({replay[0].sum().item() for replay in states}) == 16
    assert len({(torch.equal(*replay[:2]), torch.equal(*replay[1:])) for replay in states}) > 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_without_graphs_recomputes_the_same_dropout(reentrant):
    plain, checkpointed = (model_pair(**RANDOMNESS)[1].train().to("hpu") for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        model(**on_card(random_batch([6000, 4000]))).loss.backward()
    assert_close(gradients(checkpointed), gradients(plain))


def test_the_public_ops_run_on_the_card():
    real = torch.arange(50) < torch.tensor([[50], [20], [3]])
    mask = compute_mask_indices((3, 50), 0.5, 5, real.to("hpu"), min_masks=1)
    assert mask.device.type == "hpu"
    assert (mask.cpu() & real).any(-1).tolist() == mask.cpu().any(-1).tolist() == [True, True, False]

    # A regular row, an empty transcript, one that cannot be aligned, and filler.
    logits, lengths = torch.randn(4, 6, 5), torch.tensor([6, 4, 2, 0])
    labels = torch.tensor([[1, 1, 2], [-100] * 3, [3, 3, -100], [-100] * 3])
    losses = ctc_loss(logits.to("hpu"), labels, lengths, reduction="none", zero_infinity=True)
    log_probs, counts = logits.log_softmax(-1).transpose(0, 1), (labels > 0).sum(-1)
    expected = torch.nn.functional.ctc_loss(log_probs, labels.clamp(min=1), lengths, counts, 0, "none", True)
    assert_close(losses.cpu(), expected)


@pytest.mark.parametrize("adapted_first", [False, True])
def test_a_loaded_model_can_be_put_in_training_mode_on_the_card(checkpoint, adapted_first):
    if adapted_first:
        adapt_transformers_to_gaudi()
    model = Wav2Vec2ForCTC.from_pretrained(checkpoint)
    model = model if adapted_first else adapt_model(model)
    assert model.to("hpu").train().config._attn_implementation == "gaudi_fused_sdpa"


@pytest.mark.parametrize("graphs", [True, False])
def test_transcripts_equal_stocks(checkpoint, corpus, graphs):
    paths = sorted(corpus.glob("*.wav"))
    transcribe = Transcriber.from_pretrained(checkpoint, dtype="float32", graphs=graphs)
    assert transcribe.model.device.type == "hpu"
    assert transcribe(paths) == stock_transcripts(checkpoint, read_all(paths))
