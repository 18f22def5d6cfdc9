from dataclasses import replace

from optimum_gaudi.backends import select_backend
from optimum_gaudi.execution.plan import ExecutionPlan
from optimum_gaudi.execution.runner import Runner

from ..helpers import assert_close, clips_of, gradients, model_pair, random_batch

UNGRAPHED = {"use_hpu_graphs_for_training": False, "use_hpu_graphs_for_inference": False, "torch_compile": False}


def on_card(batch):
    return {name: tensor.to("hpu") for name, tensor in batch.items()}


def best_runner(model, **options):
    """`model` on the card: under graphs in lazy mode, compiled in eager mode."""
    return Runner(model.to("hpu"), replace(ExecutionPlan.best_for(select_backend("hpu")), **options))


def assert_replays_equal_stock(**config):
    """One shape, three batches of other lengths, and gradients that accumulate over them."""
    stock, ours = (model.train() for model in model_pair(**config))
    runner, losses, expected = best_runner(ours), [], []
    for seed, lengths in enumerate([[6000, 6000], [1200, 4100], [2500, 0]]):
        batch = random_batch(lengths, 6000, seed, label_width=8)
        loss = runner(**on_card(batch)).loss
        loss.backward()
        losses.append(loss.detach())
        clips = [clip for clip in clips_of(batch) if clip["input_values"].numel()]
        alone = sum(stock(**clip).loss for clip in clips) / len(clips)
        alone.backward()
        expected.append(alone.detach())
    assert_close([loss.cpu() for loss in losses], expected)
    assert_close(gradients(ours), gradients(stock), 3e-4)
