"""Keeping the best checkpoint, and stopping once it no longer improves."""

from typing import Any

from transformers import TrainerCallback

from ...log import logger


class BestCheckpointCallback(TrainerCallback):
    """Judges by the logged history alone, so a resumed run decides as an unbroken one does."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop_if_stale(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # transformers notes a best step between two saves, but then has no weights for it.
        if args.load_best_model_at_end and state.global_step and _evaluations_since_best(args, state) == 0:
            control.should_save = True
        if not control.should_training_stop:
            self._stop_if_stale(args, state, control)

    def _stop_if_stale(self, args: Any, state: Any, control: Any) -> None:
        patience = args.early_stopping_patience
        if patience and (_evaluations_since_best(args, state) or 0) >= patience:
            logger.info("Stopping early: no better %s in %d evaluations.", args.metric_for_best_model, patience)
            control.should_training_stop = True


def _evaluations_since_best(args: Any, state: Any) -> int | None:
    name, sign = "eval_" + args.metric_for_best_model.removeprefix("eval_"), -1 if args.greater_is_better else 1
    scores = list({row["step"]: sign * row[name] for row in state.log_history if name in row and row["step"]}.values())
    return len(scores) - 1 - scores.index(min(scores)) if scores else None
