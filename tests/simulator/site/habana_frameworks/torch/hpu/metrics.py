from simulated_gaudi.card import card


class _Metric:
    def __init__(self, read):
        self._read = read

    def stats(self):
        """A list of pairs, not a dict."""
        return list(self._read().items())


_METRICS = {
    "graph_compilation": _Metric(lambda: {"TotalNumber": card.events["recipe"], "TotalTime": 0, "AvgTime": 0}),
    "cpu_fallback": _Metric(lambda: {"TotalNumber": card.fallbacks.total(), "FallbackOps": dict(card.fallbacks)}),
}


def metric_global(name):
    return _METRICS.get(name)
