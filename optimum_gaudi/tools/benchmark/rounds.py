"""Running the contenders in turn, round after round, so that a noisy machine treats all alike."""

import gc
import logging
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from ...backends import select_backend
from ...checkpoints import Checkpoint
from ...data.audio.waveforms import sample_count
from ...data.corpora.corpus import Corpus, ReadOptions
from ...data.text.scoring import error_rates
from ...data.utterance import Utterance
from ...errors import UsageError, check_at_least, first_line
from ...execution.fp8.quant_config import refuse_quant_config
from ...log import logger
from . import training, transcription, transducer, whisper
from .feeding import feeding
from .memory import watching_memory
from .runtimes import export_onnx
from .work import forward_flops, matmul_peak, training_flops
from .workload import PADDED_SECONDS, RATE, BenchmarkOptions, Contender, Workload, evenly_spaced

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_EMULATED = "this device only emulates bf16, which is slow; name it in --contenders to run it"
# On a handful of clips, one word is most of the margin that a peer's int8 is allowed.
_TEST_CLIPS = 60
_CONTENDERS = {"ctc": transcription.CONTENDERS, "seq2seq": whisper.CONTENDERS, "transducer": transducer.CONTENDERS}
_built: dict[str, Contender] = {}


def benchmark(
    data: str, reading: ReadOptions, options: BenchmarkOptions, only: str | None, names: Sequence[str]
) -> dict[str, Any]:
    """The report. With `names`, only the contenders whose name contains one of them run."""
    refuse_quant_config("the benchmark")
    check_at_least(1, options, "clips", "steps", "batch_size", "rounds")
    backend, checkpoint = select_backend(options.device), Checkpoint(options.model)
    config = checkpoint.config(task := checkpoint.port().recognition_task)
    if task == "ctc" and only != "feeding":
        forward_flops(config, RATE)  # Refuses a model that the peers are not set up for.
    if task != "seq2seq" and options.language is not None:
        raise UsageError("--language is for Whisper. Drop it.")
    if task != "ctc" and only == "training":
        raise UsageError("Training is measured for CTC models only. Drop --only, or choose another --model.")
    if task == "transducer" and only == "feeding":
        raise UsageError("Feeding is measured for CTC models and Whisper. Drop --only, or choose another --model.")
    check_at_least(0, options, "workers")
    for name in ("minutes", "hours", "speed"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            raise UsageError(f"--{name} is {value}. Give a number above 0.")
    every_clip = Corpus.open(data, reading).select()
    clips = [clip for clip in every_clip if 0.1 <= clip.duration <= PADDED_SECONDS]
    if not clips:
        raise UsageError(f"{data} has no clip of 0.1 to {PADDED_SECONDS} s. Choose another corpus.")
    options = replace(options, device=backend.device.type)
    precision = "bf16" if backend.has_native_bf16() else "fp32"
    report: dict[str, Any] = {
        "machine": {"device": backend.monitor.describe_hardware() or backend.name, "native_bf16": precision == "bf16"},
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "setting": asdict(options) | {"corpus": Path(data).name},
        "absent": {},
    }
    if only == "feeding":
        report["machine"]["device"] = select_backend("cpu").monitor.describe_hardware()
        return report | {"feeding": feeding(clips, options)}
    has_int8 = only != "training" and not transcription.why_absent("optimum_gaudi int8", options.device)
    dtypes = _DTYPES | ({"int8": torch.int8} if has_int8 else {})
    peaks = {name: matmul_peak(backend, dtype) for name, dtype in dtypes.items()}

    def chosen(contenders: Mapping[str, Any]) -> dict[str, Any]:
        wanted = [name for name in contenders if not names or any(part.lower() in name.lower() for part in names)]
        wanted = [name for name in wanted if "CUDA" not in name or options.device == "cuda"]
        report["absent"] |= {name: why for name in wanted if (why := transcription.why_absent(name, options.device))}
        if precision != "bf16" and not names:
            report["absent"] = {name: _EMULATED for name in wanted if "bf16" in name} | report["absent"]
        return {name: contenders[name] for name in wanted if name not in report["absent"]}

    measured: dict[str, tuple[dict[str, Any], Sequence[Utterance], float | None]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        if only != "training":
            sample = evenly_spaced(sorted(clips, key=lambda clip: clip.duration), options.clips)
            workload = Workload(options, sample, Path(scratch), evenly_spaced(clips, _TEST_CLIPS))
            contenders = chosen(_CONTENDERS[task])
            runtimes = [module for name in contenders for module in transcription.RUNTIMES.get(name, ())]
            report["versions"] |= {module: version(module) for module in runtimes}
            if "onnx" in runtimes:
                (transducer.export_for_onnx_asr if "onnx_asr" in runtimes else export_onnx)(workload)
            work = (sum(forward_flops(config, sample_count(clip, RATE))) for clip in sample)
            flops = sum(work) if task == "ctc" else None
            measured["transcription"] = _measure(contenders, workload, report["absent"]), sample, flops
        if task == "seq2seq":
            sample = [whisper.joined(every_clip, options.minutes, Path(scratch, "recording.wav"))]
            workload = Workload(options, sample, Path(scratch))
            measured["recording"] = _measure(contenders, workload, report["absent"]), sample, None
        elif task == "ctc" and only != "transcription":
            workload = Workload(options, clips, Path(scratch))
            sample = training.trained_clips(workload)
            flops = sum(training_flops(config, sample_count(clip, RATE)) for clip in sample)
            measured["training"] = _measure(chosen(training.CONTENDERS), workload, report["absent"]), sample, flops
    # Again, as a shared machine may have been busy the first time.
    peaks = {name: max(peaks[name], matmul_peak(backend, dtype)) for name, dtype in dtypes.items()}
    report["matmul_gflops"] = {name: peak / 1e9 for name, peak in peaks.items()}
    return report | {phase: _table(*outcome, peaks, precision) for phase, outcome in measured.items()}


def _measure(
    contenders: Mapping[str, Callable[[Workload], Contender]], workload: Workload, absent: dict[str, str]
) -> dict[str, Any]:
    """Each has a process of its own, for its own threads and peak memory, unless the device admits only one."""
    shared = select_backend(workload.options.device).has_one_process
    calls: dict[str, Callable[..., Any]] = {}
    results: dict[str, Any] = {}
    with ExitStack() as stack:
        stack.callback(_built.clear)
        for name, build in contenders.items():
            logger.info("Warming up %s.", name)
            pool = None if shared else stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            call = partial(_call, pool)
            try:
                results[name], calls[name] = call(_build, name, build, workload) | {"seconds": []}, call
            except Exception as error:
                if name.startswith("optimum_gaudi"):
                    raise
                absent[name] = f"it failed ({first_line(error)})"  # A peer may not run on this device.
        for turn in range(workload.options.rounds):
            logger.info("Round %d of %d.", turn + 1, workload.options.rounds)
            for name in list(calls)[:: -1 if turn % 2 else 1]:
                seconds, results[name]["texts"], memory = calls[name](_run, name, workload.options.device)
                results[name]["seconds"].append(seconds)
                results[name]["memory"] = max(results[name]["memory"], 0 if shared else memory)
    return results


def _call(pool: ProcessPoolExecutor | None, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args) if pool is None else pool.submit(function, *args).result()


def _build(name: str, build: Callable[[Workload], Contender], workload: Workload) -> dict[str, Any]:
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    if multiprocessing.parent_process():
        logger.setLevel(logging.WARNING)
    backend = select_backend(workload.options.device)
    gc.collect()
    before, started = backend.monitor.reset_peak_memory(), time.perf_counter()
    _built[name] = build(workload)
    with watching_memory() as samples:
        loaded, remark = time.perf_counter(), _built[name].warm_up()
    with_workers = max(samples) if workload.options.device == "cpu" else 0
    times = {"load_seconds": loaded - started, "warm_up_seconds": time.perf_counter() - loaded}
    return times | {"remark": remark, "memory": max(backend.monitor.peak_memory() - before, with_workers)}


def _run(name: str, device: str) -> tuple[float, list[str] | None, int]:
    backend, started = select_backend(device), time.perf_counter()
    texts = _built[name].run()
    backend.synchronize()
    return time.perf_counter() - started, texts, backend.monitor.peak_memory()


def _table(
    results: Mapping[str, Any],
    clips: Sequence[Utterance],
    flops: float | None,
    peaks: Mapping[str, float],
    precision: str,
) -> dict[str, Any]:
    """`precision` is that of the contenders whose name gives none. Whisper's `flops` depend on what each writes."""
    audio, rows = sum(clip.duration for clip in clips), []
    for name, result in results.items():
        speeds, texts = [audio / seconds for seconds in result["seconds"]], result["texts"]
        peak = peaks[next((word for word in peaks if word in name), precision)]
        rows.append(
            {
                "name": name,
                "audio_seconds_per_second": statistics.median(speeds),
                "rounds": speeds,
                "wer": texts and error_rates([clip.text or "" for clip in clips], texts)["wer"],
                "peak_memory_mb": result["memory"] / 2**20,
                "share_of_matmul_peak": flops and statistics.median(speeds) * flops / audio / peak,
                **{key: result[key] for key in ("load_seconds", "warm_up_seconds", "remark")},
            }
        )
    return {
        "clips": len(clips),
        "audio_seconds": audio,
        "gflop_per_audio_second": flops and flops / audio / 1e9,
        "contenders": rows,
    }
