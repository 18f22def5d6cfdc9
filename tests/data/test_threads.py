import os
import threading

import numpy as np
import pytest
import torch
from transformers import Wav2Vec2FeatureExtractor

from optimum_gaudi.data.audio.waveforms import ArrayClip
from optimum_gaudi.data.batching.loading import BucketLoader, BucketSampler, SpeechDataset
from optimum_gaudi.data.batching.threads import side_by_side
from optimum_gaudi.models.frontend import Frontend

from ..helpers import assert_close


@pytest.mark.parametrize(("threads", "ahead"), [(4, False), (1, True), (4, True)])
def test_batches_are_the_same_whichever_threads_decode_them(threads, ahead):
    seen = set()

    class Watched(ArrayClip):
        def blocks(self, sampling_rate):
            seen.add(threading.current_thread())
            return super().blocks(sampling_rate)

    clips = [Watched.from_array(str(index), np.random.randn(900 + 70 * index), 8000) for index in range(11)]
    dataset = SpeechDataset(clips, Frontend(extractor=Wav2Vec2FeatureExtractor()))
    sampler = BucketSampler(dataset.plan(3, None, 2), seed=0)
    expected = list(BucketLoader(dataset, sampler))
    assert seen == {threading.current_thread()}
    seen.clear()
    torch.set_num_threads(threads)
    assert_close(list(BucketLoader(dataset, sampler, ahead)), expected, 0)
    assert threading.current_thread() not in seen


@pytest.mark.parametrize(("cores", "ranks", "expected"), [(160, 8, 4), (16, 8, 2), (4, 8, 1)])
def test_under_torchrun_each_process_decodes_on_its_share_of_the_cores(monkeypatch, cores, ranks, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    assert torch.get_num_threads() == 1  # As torchrun leaves it.
    together = threading.Barrier(expected, timeout=10)
    seen = side_by_side(lambda _: (together.wait(), threading.current_thread())[1], range(8))
    assert len(set(seen)) == expected
