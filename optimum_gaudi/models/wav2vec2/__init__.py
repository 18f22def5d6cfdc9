"""wav2vec2, exact under padding and free of host reads.

Each class has the name of the stock class that it replaces: transformers writes that name into
`architectures`, and looks models up by it.
"""

from .model import PORT

__all__ = ["PORT"]
