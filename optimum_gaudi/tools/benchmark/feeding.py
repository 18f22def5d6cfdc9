"""How fast the host can feed a device: real jobs, and the real loader, around a stand-in."""

import logging
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import soundfile

from ...checkpoints import Checkpoint
from ...data.audio.waveforms import load, sample_count
from ...data.batching.loader import BucketLoader
from ...data.batching.loading import BucketSampler, SpeechDataset
from ...data.hosts import host_pool
from ...data.utterance import Utterance
from ...errors import UsageError
from ...inference.loading import Model
from ...inference.options import DecodingOptions, RunOptions
from ...jobs.commands import run_job
from ...jobs.driver import Job
from ...log import logger
from ...workers.cores import default_workers
from .stand_in import StandIn, install
from .workload import RATE, BenchmarkOptions, evenly_spaced

_SHARE_OF_THE_HOST, _A_CARD = 0.7, 5000.0
_CLIPS_FOR_STAGES, _TRAINING_ROWS = 200, 8


def feeding(clips: Sequence[Utterance], options: BenchmarkOptions) -> dict[str, Any]:
    """Each round runs everything once. A row has the medians."""
    if not (files := [Path(clip.audio) for clip in clips if isinstance(clip.audio, str) and clip.offset is None]):
        raise UsageError("Feeding is measured on clips that are files of their own. Choose another corpus.")
    workers, checkpoint = default_workers() if options.workers is None else options.workers, Checkpoint(options.model)
    is_ctc = checkpoint.port().recognition_task == "ctc"
    decoding = DecodingOptions(language=None if is_ctc else options.language)
    model = Model(checkpoint, RunOptions(device="cpu", dtype="float32", workers=workers), decoding)
    install(device := StandIn(), pipeline := model.recognizer())
    with tempfile.TemporaryDirectory() as scratch:
        folders = _write_corpora(files, Path(scratch), options)
        job = partial(_job, Job.of(model, model.recognizer_kind, lambda _: pipeline, None, job="transcribe"))
        runs = {f"transcribe, {name}": (job, folder) for name, folder in folders.items()}
        runs["training"] = partial(_epoch, pipeline.frontend, device, workers), folders["clips"]
        rows = {name: list[dict[str, float]]() for name in runs}
        for turn in range(options.rounds):
            logger.info("Round %d of %d.", turn + 1, options.rounds)
            for name, (prepare, folder) in runs.items():
                rows[name].append(_measure(partial(prepare, folder), folder, device, workers, options.speed))
    medians = ({key: statistics.median(each[key] for each in some) for key in some[0]} for some in rows.values())
    return {
        "workers": workers,
        "card_speed": options.speed or _A_CARD,
        "runs": [{"name": name, **row} for name, row in zip(rows, medians, strict=True)],
        "stages": _stages(evenly_spaced(files, _CLIPS_FOR_STAGES), pipeline),
    }


def _write_corpora(files: Sequence[Path], scratch: Path, options: BenchmarkOptions) -> dict[str, Path]:
    """Copies of the clips, and of one recording that is made of them in their format, for `hours` each."""
    try:
        infos = [soundfile.info(file) for file in files]
    except soundfile.SoundFileError as error:
        raise UsageError("Feeding is compared with libsndfile. Choose a corpus of WAV, FLAC, MP3 or Ogg.") from error
    first, long = infos[0], scratch / f"recording{files[0].suffix}"
    with soundfile.SoundFile(long, "w", first.samplerate, first.channels, first.subtype, format=first.format) as file:
        sources = cycle(files)
        while file.frames < 60 * options.minutes * first.samplerate:
            file.write(load(Utterance("", str(next(sources))), first.samplerate)[:, None].repeat(first.channels, 1))
    count = max(round(3600 * options.hours * len(files) / sum(info.duration for info in infos)), 2)
    clips, recordings = [*islice(cycle(files), count)], [long] * max(round(60 * options.hours / options.minutes), 2)
    mix = clips[: count // 2]
    for place in reversed(evenly_spaced(range(len(mix)), len(recordings) // 2)):
        mix.insert(place, long)
    folders = {}
    for name, members in {"clips": clips, "long files": recordings, "a mix": mix, "one long file": [long]}.items():
        (folder := scratch / name).mkdir()
        for number, member in enumerate(members):
            shutil.copyfile(member, folder / f"{number:07}{member.suffix}")
        folders[name] = folder
    return folders


def _measure(
    prepare: Callable[[], Callable[[], object]], folder: Path, device: StandIn, workers: int, speed: float | None
) -> dict[str, float]:
    """Decoding alone; then the work with a device that takes no time; then with one of `speed`."""
    files, started = sorted(folder.iterdir()), time.perf_counter()
    with closing(host_pool(workers, ())) as pool:
        portions = (files[first :: 8 * workers or 1] for first in range(8 * workers or 1))
        audio = sum(
            future.result() for _, future in pool.in_order(partial(pool.submit, _decode, audio_seconds=None), portions)
        )
    decoding = audio / (time.perf_counter() - started)
    with _quietly():
        run = prepare()
        device.start(0.0)
        before, own, started = os.times(), time.thread_time(), time.perf_counter()
        run()
        ended, own, processes = time.perf_counter(), time.thread_time() - own, sum(os.times()[:4]) - sum(before[:4])
        paced = speed or _SHARE_OF_THE_HOST * audio / (ended - started)
        run, cost = prepare(), audio / paced / device.samples
        device.start(cost)
        run()
    return {
        "audio_seconds": audio,
        "rate": audio / (ended - started),
        "decoding_rate": decoding,
        "share_of_decoding": audio / (ended - started) / decoding,
        "device_thread_rate": audio / own,
        "cores": (speed or _A_CARD) * processes / audio,
        "paced_speed": paced,
        "idle_share": device.idle_share,
    }


@contextmanager
def _quietly() -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _decode(files: Sequence[Path]) -> float:
    seconds = 0.0
    for path in files:
        with soundfile.SoundFile(path) as file:
            seconds += len(file.read(dtype="float32")) / file.samplerate
    return seconds


def _job(job: Job, folder: Path) -> Callable[[], object]:
    """From listing the folder to the last line on the disk. The model is loaded already."""
    for path in (*folder.parent.glob("*.jsonl"), *folder.parent.glob(".*.journal")):
        path.unlink()
    return partial(run_job, job, [folder], folder.with_suffix(".jsonl"), {"format": None})


def _epoch(frontend: Any, device: StandIn, workers: int, folder: Path) -> Callable[[], object]:
    """The headers are read and the buckets planned already, as they are once for all epochs."""
    dataset = SpeechDataset([Utterance(path.name, str(path)) for path in sorted(folder.iterdir())], frontend)
    dataset = replace(dataset, labels=[[1] * int(15 * clip.duration) for clip in dataset.clips])
    if frontend.has_fixed_window:
        dataset = replace(dataset, max_seconds=frontend.window / frontend.sampling_rate)
    loader = BucketLoader(dataset, BucketSampler(dataset.plan(_TRAINING_ROWS, None, 8), seed=0), workers)

    def run() -> None:
        previous: Callable[[], object] = int
        for batch in loader:
            device.launch(batch["attention_mask"].numel())
            previous()
            previous = device.fetch_later([])

    return run


def _stages(files: Sequence[Path], pipeline: Any) -> dict[str, float]:
    """Audio seconds per CPU second, of each stage by itself on one worker."""
    with closing(host_pool(1, [pipeline])) as pool:
        return pool.submit(_time_stages, files, pipeline, audio_seconds=None).result()


def _time_stages(files: Sequence[Path], pipeline: Any) -> dict[str, float]:
    clips, seconds = [Utterance(path.name, str(path)) for path in files], dict[str, float]()

    def timed(stage: str, work: Callable[..., Any], *arguments: Any) -> Any:
        started = time.thread_time()
        result = work(*arguments)
        seconds[stage] = seconds.get(stage, 0) + time.thread_time() - started
        return result

    with _quietly():
        pipeline.warm_up(None)
    for clip in clips:
        stream = pipeline.stream(clip, timed("header", sample_count, clip, RATE))
        blocks = timed("decoding", list, clip.blocks(RATE))
        chunks = timed("cutting and features", list, chain.from_iterable(map(stream.feed, [*blocks, None])))
        for chunk in chunks:
            (chunk.output,) = pipeline.batcher.compute([chunk], [pipeline.new_task(clip)])
            timed("words", stream.add, chunk)
        timed("words", stream.result, sum(map(len, blocks)))
    return {stage: sum(clip.duration for clip in clips) / spent for stage, spent in seconds.items()}
