"""Choosing the language model's two weights."""

from collections.abc import Callable

_STEPS, _MOST_TRIALS = ((0.2, 1.0), (0.1, 0.5)), 60
Weights = tuple[float, float]


def best_weights(errors_at: Callable[[Weights], float], start: Weights) -> tuple[Weights, dict[Weights, float]]:
    """Walks downhill in coarse steps and then in fine ones. With the result, all that was tried."""
    best, trials = start, {start: errors_at(start)}
    for weight_step, bonus_step in _STEPS:
        while True:
            (weight, bonus), before = best, best
            moves = [(weight_step, 0.0), (-weight_step, 0.0), (0.0, bonus_step), (0.0, -bonus_step)]
            for point in ((round(weight + up, 4), round(bonus + right, 4)) for up, right in moves):
                if point not in trials and point[0] >= 0 and len(trials) < _MOST_TRIALS:
                    trials[point] = errors_at(point)
            if (best := min(trials, key=trials.__getitem__)) == before:
                break
    return best, trials
