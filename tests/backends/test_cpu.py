"""The CPU's fused kernels against the plain ones."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F

from optimum_gaudi import Transcriber
from optimum_gaudi.backends import CpuBackend, CudaBackend
from optimum_gaudi.backends.cpu import backend, onednn
from optimum_gaudi.backends.cpu.backend import CpuKernels
from optimum_gaudi.backends.layers import is_plain

from ..family import CASES, case_id
from ..helpers import (
    ARCHITECTURES,
    assert_close,
    clips_of,
    gradients,
    model_pair,
    operators_of,
    prepared,
    random_batch,
    stock_model,
    weights,
)

needs_onednn = pytest.mark.skipif(not onednn.has(torch.float32), reason="needs oneDNN on x86")


@pytest.fixture(params=["oneDNN", "BLAS"])
def matmuls(request, monkeypatch):
    """Both run on any x86, whichever is the faster there."""
    monkeypatch.setattr(onednn, "beats_blas", lambda: request.param == "oneDNN")
    monkeypatch.setattr(backend, "_processor", lambda: {"vendor_id": "AuthenticAMD"})
    return request.param


@pytest.mark.parametrize("case", CASES, ids=case_id)
@pytest.mark.parametrize("prepare", [False, True])
def test_without_gradients_every_model_still_equals_stock_on_each_clip(case, prepare, matmuls, monkeypatch):
    monkeypatch.setattr(CpuKernels, "frames_per_pass", lambda *_: 7 if prepare else 70)
    (stock, ours), batch = case.pair(), case.batch([9000, 5500, 7300], 10_000)
    name = {"Model": "last_hidden_state", "ForPreTraining": "projected_states"}.get(case.head, "logits")
    with torch.no_grad():
        actual = (prepared(ours) if prepare else ours)(**batch)[name]
    for row, clip in case.clips(batch):
        expected = stock(**clip)[name][0].detach()
        assert_close(actual[row, : len(expected)], expected)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_frozen_feature_encoder_in_pieces_leaves_loss_and_gradients_alone(name, matmuls, monkeypatch):
    monkeypatch.setattr(CpuKernels, "frames_per_pass", lambda *_: 5)
    (stock, ours), batch = model_pair(**ARCHITECTURES[name]), random_batch([6000, 4100])
    ours.train().freeze_feature_encoder()
    ours(**batch).loss.backward()
    (sum(stock(**clip).loss for clip in clips_of(batch)) / 2).backward()
    assert_close(*(model.wav2vec2.feature_projection.projection.weight.grad for model in (ours, stock)), 3e-4)


@needs_onednn
def test_the_fused_kernels_run_and_give_way_where_they_are_missing(checkpoint, matmuls, monkeypatch):
    transcribe, audio = Transcriber.from_pretrained(checkpoint, device="cpu", dtype="float32"), torch.randn(9000)
    text = transcribe(audio)
    fused = {"mkldnn::_linear_pointwise" if matmuls == "oneDNN" else "aten::addmm_", "mkldnn::_convolution_pointwise"}
    assert fused <= operators_of(lambda: transcribe(audio))
    monkeypatch.setattr(onednn, "has", lambda _: False)
    transcribe.refresh()
    assert transcribe(audio) == text and not fused & operators_of(lambda: transcribe(audio))


def test_changed_weights_lora_and_hooks_are_not_hidden_by_the_prepared_copy(checkpoint, matmuls):
    transcriber, audio = Transcriber.from_pretrained(checkpoint, device="cpu", dtype="float32"), torch.randn(9000)
    model, texts = transcriber.model, [transcriber(audio)]

    def check():
        texts.append(transcriber(audio))
        assert texts[-2] != texts[-1] == Transcriber(model, transcriber.feature_extractor, transcriber.tokenizer)(audio)

    model.wav2vec2.encoder.layers[0].attention.v_proj.weight.data.neg_()
    check()
    model.wav2vec2.feature_extractor.conv_layers[2].conv.register_forward_hook(lambda _, __, output: -output)
    check()
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["v_proj"], lora_alpha=99, init_lora_weights=False), model
    )
    check()


@needs_onednn
def test_the_prepared_copy_shares_weights_and_leaves_the_model_trainable_and_saveable(checkpoint, tmp_path, matmuls):
    transcriber = Transcriber.from_pretrained(checkpoint, device="cpu", dtype="float32")
    model, stock, batch = transcriber.model, stock_model(), random_batch([6000])
    before = {name: (module, dict(vars(module))) for name, module in model.named_modules()}
    transcriber(torch.randn(9000))
    assert {name: (module, vars(module)) for name, module in model.named_modules()} == before
    twin = prepared(model)
    assert twin is not model and twin.lm_head is model.lm_head
    assert list(map(id, twin.parameters())) == list(map(id, model.parameters()))
    for each in (model, stock):
        each.train()(**batch).loss.backward()
    assert_close(gradients(model), gradients(stock), 3e-4)
    model.save_pretrained(tmp_path)
    assert_close(weights(tmp_path), weights(checkpoint), 0)


@needs_onednn
def test_a_sparse_edit_shows_by_itself_where_torch_tracks_it_and_else_after_refresh(checkpoint, matmuls):
    transcriber, audio = Transcriber.from_pretrained(checkpoint, device="cpu", dtype="float32"), torch.randn(9000)
    weight, texts = transcriber.model.wav2vec2.feature_extractor.conv_layers[-1].conv.weight, [transcriber(audio)]
    with torch.no_grad():
        weight[0, 0, 1] += 100
    texts.append(transcriber(audio))
    weight.data[0, 0, 1] -= 100
    transcriber.refresh()
    assert transcriber(audio) == texts[0] != texts[1]


def test_a_hook_gets_the_module_that_it_was_put_on(checkpoint, matmuls):
    transcriber, seen = Transcriber.from_pretrained(checkpoint, device="cpu", dtype="float32"), []
    layer = transcriber.model.wav2vec2.encoder.layers[1]
    layer.register_forward_hook(lambda module, *_: seen.append(module))
    transcriber(torch.randn(9000))
    assert seen == [layer]


def convolution_and_gradients(convolve, layer, hidden):
    output = convolve(hidden := hidden.to(layer.weight.dtype).requires_grad_())
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return [each.double() for each in (output, *torch.autograd.grad(output, [hidden, *layer.parameters()], incoming))]


@needs_onednn
@pytest.mark.parametrize("kind", [CpuBackend, CudaBackend])  # CUDA's is plain torch, and runs anywhere.
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (1, 75), (3, 40), (35, 9)])
@pytest.mark.parametrize(("taps", "groups", "bias"), [(16, 2, True), (19, 1, False), (128, 3, True)])
def test_a_long_filter_and_its_gradients_equal_torchs(rows, length, taps, groups, bias, kind):
    layer = torch.nn.Conv1d(6, 12, taps, padding=taps // 2, groups=groups, bias=bias)
    hidden, exact = torch.randn(rows, length, 6).mT, copy.deepcopy(layer).double()

    def ours(each):
        return F.gelu(kind.kernels.long_conv1d(each, layer))

    assert ("_Convolution" if kind is CpuBackend else "aten::bmm") in operators_of(lambda: ours(hidden))
    expected = convolution_and_gradients(lambda each: F.gelu(exact(each)), exact, hidden)
    assert_close(convolution_and_gradients(ours, layer, hidden), expected)


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize(
    "options", [{"padding": "same"}, {"padding": 8, "padding_mode": "reflect"}, {"stride": 5}, {"stride": 20}], ids=str
)
def test_other_convolutions_keep_their_meaning(options, with_gradients, matmuls):
    layer, hidden = torch.nn.Conv1d(4, 6, 17, **options), torch.randn(2, 4, 60)
    with torch.set_grad_enabled(with_gradients):
        assert_close(CpuBackend.kernels.long_conv1d(hidden, layer), layer(hidden))
    if is_plain(layer) and onednn.has(torch.float32):
        assert_close(CpuBackend.kernels.for_inference(layer, False, torch.float32)(hidden), layer(hidden))


@torch.no_grad()
def test_a_feature_encoder_runs_with_plain_tensors_for_weights_as_in_a_replica_of_data_parallel():
    (stock, ours), audio = model_pair(), torch.randn(1, 4000)
    for module in ours.wav2vec2.feature_extractor.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            setattr(module, name, parameter.detach())
    assert_close(ours.wav2vec2.feature_extractor(audio), stock.wav2vec2.feature_extractor(audio))
