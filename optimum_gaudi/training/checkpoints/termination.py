"""SIGTERM: finish the step, save, and exit."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import TrainerCallback

from ...log import logger

# Asking the other ranks reads a card, so there it is not done at every step.
_STEPS_BETWEEN_POLLS = 10


class TerminationCallback(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._signalled = self._agreed = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signal, unless the program has a handler of its own."""
        self._signalled = self._agreed = False
        ours = threading.current_thread() is threading.main_thread()
        ours = ours and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if ours:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._signalled:  # Too late for a checkpoint of its own, but the sender still expects an exit.
            self._exit("Stopped by SIGTERM at the end of training.")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.world_size == 1:
            self._agreed = self._signalled
        elif args.use_cpu or state.global_step % _STEPS_BETWEEN_POLLS == 0 or control.should_training_stop:
            if self._signalled:
                self._trainer.accelerator.set_trigger()
            self._agreed = self._trainer.accelerator.check_trigger()
        # At an epoch's end its evaluation comes first, as a resumed run would not make up for it.
        control.should_save |= self._agreed and state.epoch % 1 != 0

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save |= self._agreed

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._agreed:
            self._exit(f"Stopped by SIGTERM, and saved checkpoint-{state.global_step}.")

    def _exit(self, what: str) -> None:
        logger.warning("%s Continue with --resume_from_checkpoint.", what)
        raise SystemExit(128 + signal.SIGTERM)


def with_steadfast_workers(loader: Any) -> Any:
    """`loader`, whose workers outlive a SIGTERM to the whole job. Their death would end the run before it saves."""
    inner = getattr(loader, "base_dataloader", loader)
    if hasattr(signal, "sigwaitinfo") and getattr(inner.worker_init_fn, "func", None) is not _obey_only_the_parent:
        inner.worker_init_fn = partial(_obey_only_the_parent, inner.worker_init_fn)
    return loader


def _obey_only_the_parent(initialise: Callable[[int], None] | None, worker: int) -> None:
    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
    if initialise is not None:
        initialise(worker)
