import numpy as np
import soxr
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.ops.norm import normalized_conv_factors

from ..helpers import assert_close


def normalized_conv(*args):
    return torch.bmm(*normalized_conv_factors(*args))


def conv_then_norm(clip, filters, stride, gain, shift):
    convolved = F.conv1d(clip.double()[None, None], filters.double()[:, None], stride=stride)
    return F.group_norm(convolved, len(filters), gain.double(), shift.double(), 1e-5)[0].T.float()


@given(st.integers(1, 12), st.integers(1, 6), st.lists(st.integers(60, 300), min_size=1, max_size=3))
def test_each_row_equals_a_convolution_and_group_norm_of_its_real_samples(width, stride, lengths):
    samples, filters, gain, shift = torch.randn(len(lengths), 300) + 2, torch.randn(5, width), *torch.randn(2, 5)
    output = normalized_conv(samples, torch.tensor(lengths), filters, stride, gain, shift, 1e-5)
    for row, length in enumerate(lengths):
        expected = conv_then_norm(samples[row, :length], filters, stride, gain, shift)
        assert_close(output[row, : len(expected)], expected)


def test_a_filter_in_the_empty_band_of_telephone_audio_keeps_its_precision():
    muffled = np.convolve(np.random.randn(8000), np.hanning(9), "same")
    clip = torch.tensor(soxr.resample(muffled / muffled.std(), 8000, 16_000)).float()
    filters, gain, shift = torch.tensor([[0.0, 0, 1, -5, 10, -10, 5, -1, 0, 0]]), torch.ones(1), torch.zeros(1)
    output = normalized_conv(clip[None], None, filters, 5, gain, shift, 1e-5)
    assert_close(output[0], conv_then_norm(clip, filters, 5, gain, shift), 5e-4)
