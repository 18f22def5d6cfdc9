"""Every difference between the supported transformers releases that the package has to know."""

from torch import nn
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2PreTrainedModel

# Releases that collect hidden states with hooks report the last layer's output. Earlier ones report
# it after the stable encoder's final norm.
LAST_HIDDEN_STATE_IS_NORMED = not getattr(Wav2Vec2PreTrainedModel, "_can_record_outputs", None)


def drop_hub_kernels(model: nn.Module) -> None:
    """Undo recent releases' default of Hub kernels, under which `model.train()` raises on a Gaudi card."""
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False  # type: ignore[assignment]
