"""Fine-tune wav2vec2 briefly on the bundled synthetic corpus, and compare it before and after."""

import csv
import sys
from pathlib import Path

import jiwer

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main as optimum_gaudi

MODEL = "facebook/wav2vec2-base-960h"
CORPUS = Path(__file__).parent / "corpus"
OUTPUT = "runs/demo"


def transcribe(model: str, paths: list[Path]) -> list[str]:
    return [text.lower() for text in Transcriber.from_pretrained(model)(paths)]


def main() -> None:
    flags = (
        f"--model_name_or_path {MODEL} --output_dir {OUTPUT} --overwrite_output_dir --do_train --save_strategy no "
        "--max_steps 75 --per_device_train_batch_size 4 --learning_rate 5e-5 --warmup_steps 8 --mask_time_prob 0"
    )
    if status := optimum_gaudi(["finetune", "--dataset_name", str(CORPUS), *flags.split()]):
        sys.exit(status)

    with (CORPUS / "metadata.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    said, paths = [row["text"] for row in rows], [CORPUS / row["file_name"] for row in rows]
    before, after = transcribe(MODEL, paths), transcribe(OUTPUT, paths)

    for texts in list(zip(said, before, after, strict=True))[:5]:
        print("\nsaid:   {}\nbefore: {}\nafter:  {}".format(*texts))
    print(f"\nWER on {len(rows)} unseen synthetic clips: {jiwer.wer(said, before):.1%} before, ", end="")
    print(f"{jiwer.wer(said, after):.1%} after. The model is in {OUTPUT}.")


if __name__ == "__main__":
    main()
