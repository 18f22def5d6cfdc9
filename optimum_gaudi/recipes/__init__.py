"""One skeleton for training, and one definition per task, in the module of its name."""

from importlib import import_module
from typing import Any


def recipe_for(task: str) -> Any:
    """The `Recipe` class of one of a port's tasks."""
    return import_module(f".{task}", __package__).RECIPE
