"""The flags of an encoder that is fine-tuned to write text, named as in optimum-habana's example."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import check_at_least, check_probabilities
from ..training.setup.fields import option
from .lora import LoraArguments

_DROPOUTS = [f"{place}_dropout" for place in ("attention", "activation", "feat_proj", "hidden", "final")]
_PROBABILITIES = (*_DROPOUTS, "layerdrop", "mask_time_prob", "mask_feature_prob")
_SPAN_LENGTHS = ("mask_time_length", "mask_feature_length")


@dataclass
class EncoderArguments(LoraArguments):
    model_name_or_path: str = field(metadata={"help": "A checkpoint folder, or a name on the Hugging Face Hub."})
    cache_dir: str | None = option(None, "Where to keep downloaded models.")
    freeze_feature_encoder: bool = option(True, "Leave the convolutional feature encoder as it is.")
    attention_dropout: float = option(0.0, "Dropout on attention probabilities.")
    activation_dropout: float = option(0.0, "Dropout inside the feed-forward layers.")
    feat_proj_dropout: float = option(0.0, "Dropout on the projected features.")
    hidden_dropout: float = option(0.0, "Dropout on each sub-layer's output.")
    final_dropout: float = option(0.0, "Dropout before the CTC head.")
    layerdrop: float = option(0.0, "Probability of dropping a transformer layer for one step.")
    mask_time_prob: float = option(0.05, "SpecAugment: about this share of frames is masked.")
    mask_time_length: int = option(10, "SpecAugment: frames per masked span.")
    mask_feature_prob: float = option(0.0, "SpecAugment: about this share of features is masked.")
    mask_feature_length: int = option(10, "SpecAugment: features per masked span.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_probabilities(self, *_PROBABILITIES)
        check_at_least(1, self, *_SPAN_LENGTHS)

    def config_overrides(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_PROBABILITIES, *_SPAN_LENGTHS)}
