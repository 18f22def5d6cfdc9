"""The simulated card's state, and the counters that tests read."""

import math
import os
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from .settings import is_lazy


class DocumentedError(RuntimeError):
    """What a real card is documented to refuse."""


class UnverifiedError(RuntimeError):
    """What no source vouches for, or what a real card would silently freeze into a graph."""


@dataclass
class Card:
    strict: bool = os.environ.get("SIMULATED_GAUDI_LEVEL", "strict") == "strict"
    """False enforces only documented errors."""
    initialized: bool = False
    events: Counter = field(default_factory=Counter)
    """host_read, mask_write, capture, replay, uncaptured, graph freed, mark_step, recipe, dynamo_graph, each kernel."""
    fallbacks: Counter = field(default_factory=Counter)
    generator: torch.Generator = field(default_factory=torch.Generator)
    tape: list | None = None
    """The operations of the graph that is being captured."""
    dry_run: bool = False
    """Whether recipes are recorded without being run. Only the end of a capture switches it off."""
    dynamic_shapes: bool = False
    runs_compiled: bool = False
    compiled_generators: dict = field(default_factory=dict)
    """The random state of each compiled graph that has run since `torch.manual_seed`."""
    workspace: float = math.inf
    """The most operations that a recipe finds scratch memory for."""
    queue: list = field(default_factory=list)
    recipes: set = field(default_factory=set)

    def unverified(self, what):
        if self.strict:
            raise UnverifiedError(what)

    def frozen_if_capturing(self, what):
        if self.tape is not None:
            self.unverified(f"{what} during capture would be frozen into the graph")

    def enqueue(self, signature):
        """Lazy mode compiles one recipe per sequence of operations and shapes; eager mode one per operation."""
        if vars(self).setdefault("owner", os.getpid()) != os.getpid():
            raise DocumentedError("The card belongs to the process that took it, and this is a fork of that")
        self.initialized = True
        self.queue.append(signature)
        if not is_lazy():
            self.launch()

    def launch(self):
        if self.queue:
            recipe, size, self.queue = hash(tuple(self.queue)), len(self.queue), []
            if size > self.workspace:
                raise RuntimeError(
                    "Graph launch failed.\n"
                    f"[Rank:0] FATAL ERROR :: MODULE:PT_SYNHELPER workspace Allocation of size ::{size} failed!"
                )
            self.events["recipe"] += recipe not in self.recipes
            self.recipes.add(recipe)

    def host_read(self, what):
        self.frozen_if_capturing(f"a host read ({what})")
        if self.dry_run and self.tape is None:
            self.unverified("after a dry run that never ended, the host would read values that were not computed")
        self.events["host_read"] += 1
        self.launch()

    @contextmanager
    def own_randomness(self):
        """CPU kernels draw from the card's generator, and leave the host's as it was."""
        host = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host)


card = Card()


def host_random_state():
    """Changes whenever Python, NumPy or torch draws a number on the host."""
    _, keys, position, *_ = np.random.get_state()
    return hash((random.getstate(), keys.tobytes(), position, torch.get_rng_state().numpy().tobytes()))


@contextmanager
def watch():
    """Yields a Counter that, on exit, holds the events inside, with "fallback" and "host_draw"."""
    seen, before, fallbacks, state = Counter(), card.events.copy(), card.fallbacks.total(), host_random_state()
    yield seen
    seen.update(card.events - before)
    seen.update(fallback=card.fallbacks.total() - fallbacks, host_draw=int(host_random_state() != state))
