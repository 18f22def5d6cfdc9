from simulated_gaudi.card import card
from simulated_gaudi.settings import is_lazy


def mark_step(device_str="", sync=False):
    card.events["mark_step" if is_lazy() else "mark_step in eager mode"] += 1
    card.launch()


def mark_step_if_lazy():
    if is_lazy():
        mark_step()
