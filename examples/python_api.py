"""The Python API in short: train with your own data and collator, then transcribe.

Usage: python examples/python_api.py [MODEL [OUTPUT_FOLDER]]
"""

import csv
import sys
from pathlib import Path
from typing import Any

import soundfile
from transformers import AutoModelForCTC, AutoProcessor

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments, Transcriber, adapt_transformers_to_gaudi

name = sys.argv[1] if len(sys.argv) > 1 else "facebook/wav2vec2-base-960h"
output = sys.argv[2] if len(sys.argv) > 2 else "runs/python-api"
corpus = Path(__file__).parent / "demo" / "corpus"
rows = list(csv.DictReader((corpus / "metadata.csv").read_text().splitlines()))

adapt_transformers_to_gaudi()
model, processor = AutoModelForCTC.from_pretrained(name), AutoProcessor.from_pretrained(name)
model.freeze_feature_encoder()


def collate(batch: list[dict[str, str]]) -> dict[str, Any]:
    audio = [soundfile.read(corpus / row["file_name"])[0] for row in batch]
    # The mask is what makes padding harmless; base checkpoints' processors leave it out unless asked.
    inputs = processor.feature_extractor(
        audio, sampling_rate=16_000, padding=True, return_attention_mask=True, return_tensors="pt"
    )
    text = processor.tokenizer([row["text"].upper() for row in batch], padding=True, return_tensors="pt")
    return {**inputs, "labels": text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)}


args = GaudiTrainingArguments(output, max_steps=10, save_strategy="no", remove_unused_columns=False, report_to="none")
trainer = GaudiTrainer(model, args=args, data_collator=collate, train_dataset=rows[:200], processing_class=processor)
trainer.train()
trainer.save_model()

print(Transcriber.from_pretrained(output)([corpus / row["file_name"] for row in rows[-3:]]))
