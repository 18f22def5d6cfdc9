"""Every difference between the supported transformers releases that the package has to know."""

from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2PreTrainedModel

# Releases that collect hidden states with hooks report the last layer's output. Earlier ones report
# it after the stable encoder's final norm.
LAST_HIDDEN_STATE_IS_NORMED = not getattr(Wav2Vec2PreTrainedModel, "_can_record_outputs", None)
