"""Run optimum-habana's one-card LibriSpeech recipe on this machine's card, and print both sets of figures.

Usage: python benchmarks/librispeech_recipe.py LIBRISPEECH OUTPUT [--hpu_mode lazy|eager] [more finetune flags]

LIBRISPEECH holds the folders train-clean-100 and dev-clean. Running it in both modes shows which is faster.
"""

import argparse
import json
import sys
from pathlib import Path

from optimum_gaudi.cli import main as optimum_gaudi
from optimum_gaudi.cli.parser import overridden

RECIPE = """--model_name_or_path facebook/wav2vec2-large-lv60 --dataset_config_name clean --train_split_name train.100
--eval_split_name validation --preprocessing_num_workers 64 --dataloader_num_workers 8 --text_column_name text
--chars_to_ignore ",?.!-;:\u201c%\u2018\u201d --gaudi_config_name Habana/wav2vec2 --sdp_on_bf16 --trust_remote_code True
--use_habana --do_train --do_eval --num_train_epochs 3 --per_device_train_batch_size 4 --learning_rate 3e-4
--warmup_steps 500 --layerdrop 0.0 --freeze_feature_encoder --throughput_warmup_steps 3
--attn_implementation gaudi_fused_sdpa --bf16"""
LAZY = "--use_lazy_mode --use_hpu_graphs_for_training --use_hpu_graphs_for_inference"

# WER, and training and evaluation samples per second. The first row is this recipe in its README, which names no
# card and gives "about 6 h": 3 x 28,539 clips in that time. The others are its CI baselines: 2 epochs, batch 8.
PUBLISHED = {
    "optimum-habana, 1 card": ("0.0423", "about 4", "not given"),
    "optimum-habana CI, 8 x Gaudi 1": ("0.0496", "63.0", "54.2"),
    "optimum-habana CI, 8 x Gaudi 2": ("0.1109", "225.6", "196.7"),
    "optimum-habana CI, 8 x Gaudi 3": ("0.0620", "392.0", "369.0"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("corpus")
    parser.add_argument("output")
    parser.add_argument("--hpu_mode", choices=["lazy", "eager"], default="lazy")
    options, more = parser.parse_known_args()
    flags = [*RECIPE.split(), *LAZY.split() * (options.hpu_mode == "lazy"), "--hpu_mode", options.hpu_mode]
    flags += ["--dataset_name", options.corpus, "--output_dir", options.output]
    if status := optimum_gaudi(["finetune", *overridden(flags, more)]):
        sys.exit(status)

    results = json.loads(Path(options.output, "all_results.json").read_text())
    ours = (f"{results['eval_wer']:.4f}", *(f"{results[f'{p}_samples_per_second']:.1f}" for p in ("train", "eval")))
    rows = {"": ("WER", "train samples/s", "eval samples/s"), f"this run, {options.hpu_mode} mode": ours} | PUBLISHED
    for name, figures in rows.items():
        print(f"{name:<32}" + "".join(f"{figure:>17}" for figure in figures))


if __name__ == "__main__":
    main()
