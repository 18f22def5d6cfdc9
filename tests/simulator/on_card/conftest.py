import habana_frameworks.torch  # noqa: F401
import pytest
from simulated_gaudi.card import watch
from transformers import Trainer, TrainerCallback


@pytest.fixture
def steps(monkeypatch):
    """What the card saw in each optimizer step of any Trainer after warm-up, loading the batch included."""
    seen = []

    class Watcher(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.watching = watch()
            self.events = self.watching.__enter__()

        def on_step_end(self, *args, **kwargs):
            self.watching.__exit__(None, None, None)
            seen.append(self.events)
            self.on_train_begin()

    train = Trainer.train

    def watched(trainer, *args, **kwargs):
        trainer.add_callback(Watcher)
        return train(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "train", watched)
    return seen
