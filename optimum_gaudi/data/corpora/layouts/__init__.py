"""One reader per corpus layout. Each returns the corpus's parts, or nothing for a path in another layout."""

from .arrow import read_dataset, read_hub_dataset, read_parquet_folder, read_saved_dataset
from .common import Part, ReadOptions
from .folders import read_librispeech, read_loose_files
from .manifests import read_audio_folder, read_common_voice, read_manifest_file, read_named_manifests
from .toolkits import read_fairseq, read_kaldi

# In the order in which they are tried.
READERS = (
    read_saved_dataset,
    read_kaldi,
    read_fairseq,
    read_common_voice,
    read_manifest_file,
    read_audio_folder,
    read_librispeech,
    read_named_manifests,
    read_parquet_folder,
    read_loose_files,
)

__all__ = ["READERS", "Part", "ReadOptions", "read_dataset", "read_hub_dataset"]
