"""Loading an optimizer's state also loads its old settings. The flags of the run that resumes must apply."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from ...log import logger

_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")
_FLAGS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


def fixed_optimizer_flags(args: Any) -> dict[str, Any]:
    """Those that `keeping_settings` cannot apply."""
    schedule, optimizer = (getattr(flag, "value", flag) for flag in (args.lr_scheduler_type, args.optim))
    follows_scores = schedule in ("reduce_lr_on_plateau", "greedy")
    flags = {
        "--optim": optimizer.removesuffix("_fused"),
        "--lr_scheduler_type": schedule if follows_scores else "by steps",
    }
    names = _FLAGS if args.deepspeed else _FLAGS[:1] if follows_scores else ()
    return flags | {f"--{name}": getattr(args, name) for name in names}


@contextmanager
def keeping_settings(trainer: Any) -> Iterator[None]:
    """Around the loading."""
    wanted = [{name: group[name] for name in _SETTINGS if name in group} for group in trainer.optimizer.param_groups]
    yield
    groups, changes = trainer.optimizer.param_groups, dict[str, Any]()
    for group, settings in zip(groups, wanted, strict=True):
        changes |= {name: (group[name], new) for name, new in settings.items() if group.get(name, new) != new}
        if group.get("initial_lr") and "initial_lr" in settings:
            group["lr"] = group["lr"] * (settings["initial_lr"] / group["initial_lr"])
        group.update(settings)
    schedule = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    if "initial_lr" in changes and hasattr(schedule, "base_lrs"):
        schedule.base_lrs = [group["initial_lr"] for group in groups]
    if isinstance(schedule, LambdaLR):  # Its warm-up and its length are those of the flags.
        for group, base, factor in zip(groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
            group["lr"] = base * factor(schedule.last_epoch)
        schedule.load_state_dict(schedule.state_dict() | {"_last_lr": [group["lr"] for group in groups]})
    for name, (old, new) in changes.items():
        logger.info("The %s was %s, and goes on as %s.", name.replace("initial_lr", "learning rate"), old, new)
