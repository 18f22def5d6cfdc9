import threading

import numpy as np
import pytest
import torch
from transformers import Wav2Vec2FeatureExtractor

from optimum_gaudi.data.audio.waveforms import ArrayClip
from optimum_gaudi.data.batching.loading import BucketLoader, BucketSampler, SpeechDataset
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
