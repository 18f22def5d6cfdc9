"""Speed and peak memory of this tree beside an earlier commit's, in alternating rounds.

Usage: python benchmarks/against_commit.py COMMIT LIBRISPEECH_FOLDER [ROUNDS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

ROOT = Path(__file__).parent.parent
CTC, WHISPER = "facebook/wav2vec2-base-960h", "openai/whisper-tiny"


def work_for(task, dtype, folder):
    import soundfile
    import torch
    from transformers import AutoModelForCTC

    from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments, Transcriber
    from optimum_gaudi.cli import main

    files = sorted(Path(folder).rglob("*.flac"), key=lambda file: soundfile.info(file).duration)
    clips = [soundfile.read(files[len(files) * share // 10], dtype="float32")[0] for share in (2, 6)]
    if task == "CTC on files":
        return lambda: main(["transcribe", str(files[len(files) // 2].parent), "--model", CTC, "--dtype", dtype])
    if task != "training":
        transcriber = Transcriber.from_pretrained(CTC if task == "CTC" else WHISPER, device="cpu", dtype=dtype)
        return lambda: transcriber(clips)
    model = AutoModelForCTC.from_pretrained(CTC, mask_time_prob=0, layerdrop=0, attention_dropout=0)
    model.freeze_feature_encoder()
    rows = [torch.from_numpy(clip[: len(clips[0])]) for clip in clips]
    data = [
        {"input_values": row, "attention_mask": torch.ones(len(row)), "labels": torch.arange(5, 25)} for row in rows
    ]
    options = {"use_cpu": True, "bf16": dtype == "bfloat16", "save_strategy": "no", "report_to": "none"}
    args = GaudiTrainingArguments(tempfile.gettempdir(), max_steps=1, learning_rate=1e-7, **options)
    return GaudiTrainer(model, args=args, train_dataset=data).train


def serve(task, dtype, folder):
    with redirect_stdout(sys.stderr):
        work = work_for(task, dtype, folder)
    for _ in sys.stdin:
        started = time.perf_counter()
        with redirect_stdout(sys.stderr):
            work()
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        print(time.perf_counter() - started, int(peak) / 1024, flush=True)


def compare(homes, task, dtype, folder, rounds):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    command = [sys.executable, __file__, "--serve", task, dtype, folder]
    workers = [subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(home)}, **pipes) for home in homes]
    results = [[], []]
    for turn in range(rounds + 1):
        for side in (0, 1) if turn % 2 else (1, 0):
            print(file=workers[side].stdin, flush=True)
            results[side].append([float(word) for word in workers[side].stdout.readline().split()])
    for worker in workers:
        worker.communicate()
    ratios = [before[0] / now[0] for before, now in zip(*results, strict=True)][1:]  # The first warms up.
    low, median, high = statistics.quantiles(ratios)
    memory = f"{results[1][-1][1]:.0f} against {results[0][-1][1]:.0f} MB"
    print(f"{task}, {dtype}: {median:.3f} times the speed (quartiles {low:.3f} to {high:.3f}); {memory}", flush=True)


def main(commit, folder, rounds="30"):
    from optimum_gaudi.backends import select_backend

    cpu = select_backend("cpu")
    print(cpu.monitor.describe_hardware())
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit, "optimum_gaudi"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        for dtype in ("float32", "bfloat16") if cpu.has_native_bf16() else ("float32",):
            for task in ("CTC", "CTC on files", "Whisper", "training"):
                compare([earlier, ROOT], task, dtype, folder, int(rounds))


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1] == "--serve" else main(*sys.argv[1:])
