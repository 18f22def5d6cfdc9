"""Adam's step counts, which torch keeps for each parameter and the card's FusedAdamW for each group.

With a group's count, a parameter that starts late has new moments and an old bias correction: steps up to 7 times
too large. So we keep torch's counts for both, and their saved states are interchangeable.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def counted_per_parameter(optimizer: Any) -> Iterator[None]:
    """Inside, FusedAdamW meets in each step groups whose members have all taken the same number of steps."""
    whole: list[dict[str, Any]] = []

    def split(*_: Any) -> None:
        whole[:], parts = optimizer.param_groups, []
        for group in whole:
            by_count = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_count[optimizer.state[parameter].get("step", 0)].append(parameter)
            parts += [group | {"params": members, "step": count} for count, members in by_count.items()]
        optimizer.param_groups = parts

    def join(*_: Any) -> None:
        for part in optimizer.param_groups:
            for parameter in part["params"]:
                optimizer.state[parameter]["step"] = part["step"]
        optimizer.param_groups = list(whole)
        for group in whole:  # For whoever goes on with it outside.
            group["step"] = max((optimizer.state.get(each, {}).get("step", 0) for each in group["params"]), default=0)
        whole.clear()

    with optimizer.register_step_pre_hook(split), optimizer.register_step_post_hook(join):
        try:
            yield
        finally:
            optimizer.param_groups = list(whole) or optimizer.param_groups  # A step may have raised.


def adopt_counts(optimizer: Any, idle_steps: Mapping[Tensor, int]) -> None:
    """Make a state that either AdamW saved this one's. `idle_steps` are those that a parameter sat out at the start."""
    own = {name: value for name, value in optimizer.defaults.items() if name in ("fused", "foreach", "capturable")}
    for group in optimizer.param_groups:
        group.update(own)
        for parameter in group["params"]:
            if state := optimizer.state.get(parameter):
                count = int(state["step"])
                if not count and "step" in group:  # The bridge's class alone leaves it at 0.
                    count = max(group["step"] - idle_steps.get(parameter, 0), 1)
                if isinstance(state["step"], Tensor) and own:
                    state["step"] = state["step"].to(parameter.device if own.get("fused") else None).fill_(count)
                else:
                    state["step"] = count
