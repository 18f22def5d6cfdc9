import pytest
from simulated_gaudi.card import watch
from simulated_gaudi.settings import GENERATION, MISSING_KERNELS, is_lazy

from ...hardware.helpers import assert_replays_equal_stock
from ...hardware.test_model import test_transcripts_equal_stocks  # noqa: F401
from ...helpers import RANDOMNESS, finetune

pytestmark = pytest.mark.skipif(GENERATION != "GAUDI" and "CTCLoss" not in MISSING_KERNELS, reason="has the kernels")


def test_the_graph_ends_at_the_logits_and_the_loss_is_still_stocks():
    with watch() as seen:
        assert_replays_equal_stock()
    assert seen["capture" if is_lazy() else "dynamo_graph"] == 1
    assert seen["FusedSDPA"] == seen["CTCLoss"] == seen["fallback"] == 0


def test_finetuning_names_its_fallbacks_and_compiles_nothing_per_batch(checkpoint, corpus, tmp_path, steps, caplog):
    finetune(checkpoint, corpus, tmp_path, "hpu", bf16=True, max_steps=10, max_graphs=1, **RANDOMNESS)
    why = "first-generation Gaudi" if GENERATION == "GAUDI" else "the bridge lacks the fused kernel"
    assert f"attention: torch SDPA ({why}); CTC loss: torch, on the host ({why})" in caplog.text
    del steps[0]["recipe"], steps[1]["recipe"]  # The optimizer's: without its state, and with it.
    assert [step["recipe"] + step["fallback"] + step["host_draw"] for step in steps] == [0] * 10
    assert ("AdamW (the bridge lacks the fused one)" in caplog.text) == ("FusedAdamW" in MISSING_KERNELS)
