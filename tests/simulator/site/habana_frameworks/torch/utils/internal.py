from simulated_gaudi.settings import is_lazy

__all__ = ["is_lazy"]
