"""One reader per corpus layout. Each returns the parts that it finds in a tree, which may be none."""

from .arrow import read_dataset, read_hub_dataset, read_parquet_folder, read_saved_dataset
from .common import Omission, Part, ReadOptions
from .folders import read_librispeech
from .manifests import read_audio_folder, read_common_voice, read_manifest_file, read_named_manifests
from .toolkits import read_fairseq, read_kaldi

# By the names that --layout takes, in order of preference. Audio that none of them lists is read as "loose".
READERS = {
    "dataset": read_saved_dataset,
    "kaldi": read_kaldi,
    "fairseq": read_fairseq,
    "common_voice": read_common_voice,
    "manifest": read_manifest_file,
    "metadata": read_audio_folder,
    "librispeech": read_librispeech,
    "tables": read_named_manifests,
    "parquet": read_parquet_folder,
}
LOOSE = "loose"

__all__ = ["LOOSE", "READERS", "Omission", "Part", "ReadOptions", "read_dataset", "read_hub_dataset"]
