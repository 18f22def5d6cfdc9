"""A trainer's steps on its device: the runner, step marks and seeds."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import is_compiled_module
from numpy.random import SeedSequence
from transformers import TrainerCallback

from ..backends import Backend
from ..execution.decoding import StaticDecoder
from ..execution.plan import DEFAULT_MAX_GRAPHS, ExecutionPlan
from ..execution.runner import Runner
from ..log import logger
from ..models.port import static_head
from ..temporary import temporarily
from .setup.choices import choose_plan
from .update.optimizer import FusedUpdate


class Device(TrainerCallback):
    def __init__(self, trainer: Any, backend: Backend, fused: FusedUpdate, begin: Callable[[], None]) -> None:
        self.backend, self.graph_budget = backend, DEFAULT_MAX_GRAPHS
        self._trainer, self._fused, self._begin = trainer, fused, begin
        self._model: Any = None
        self._runner: Runner | None = None
        self._seeds, self._step = False, ExitStack()

    def plan(self) -> tuple[ExecutionPlan, list[str]]:
        return choose_plan(
            self._trainer.model, self._trainer.args, self._trainer.gaudi_config, self.backend, self.graph_budget
        )

    @property
    def runner(self) -> Runner | None:
        """Built at the first step, when the model has reached its device; None for a model with no static port."""
        if self._model is not (trainer := self._trainer).model:
            (plan, notes), head = self.plan(), static_head(trainer.model)
            self._model, self._runner = trainer.model, Runner(head, plan) if head else None
            line = self._runner.describe(with_loss=True) if self._runner else f"Running on {self.backend.name}"
            logger.info(line if trainer.optimizer is None else f"{line}; {self._fused.describe(trainer.optimizer)}")
            for note in notes:
                logger.warning(note)
        return self._runner

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around one batch's forward and backward pass."""
        with runner.installed() if (runner := self.runner) and runner.plan.is_static else nullcontext():
            yield
        self.backend.mark_step()

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Inside, generation follows the run's precision and plan."""
        with ExitStack() as stack:
            if (runner := self.runner) and runner.model.task == "seq2seq":
                stack.enter_context(temporarily(runner.model, "static_decoder", StaticDecoder(runner)))
            with torch.autocast(self.backend.device.type, torch.bfloat16, enabled=bool(self._trainer.args.bf16)):
                yield

    @contextmanager
    def seeding_each_step(self) -> Iterator[None]:
        """For compiled graphs, whose random state no checkpoint holds and no warm-up can undo."""
        by_others = self._trainer.args.torch_compile or any(map(is_compiled_module, self._trainer.model.modules()))
        self._seeds = self.backend.compiled_graphs_keep_random_state and (by_others or self.plan()[0].compiled)
        with self._step:
            yield

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._begin()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._seeds:
            # Samplers draw from the host's generator, and must go on drawing alike on every rank.
            self._step.enter_context(torch.random.fork_rng(devices=[]))
            torch.manual_seed(SeedSequence([args.seed, args.process_index, state.global_step]).generate_state(1).item())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.backend.mark_step()
        self._step.close()
