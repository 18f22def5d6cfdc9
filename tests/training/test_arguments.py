import json
import time
from dataclasses import fields

import pytest
import torch
import transformers
from transformers import HfArgumentParser, TrainerCallback

from optimum_gaudi import GaudiConfig, GaudiTrainer, GaudiTrainingArguments, adapt_transformers_to_gaudi, compat
from optimum_gaudi.errors import UsageError

from ..helpers import examples, pad_examples, stock_model

# Every field that optimum-habana 1.21.2 adds, with a value that is not its default here.
HONOURED = """use_habana gaudi_config_name use_lazy_mode use_hpu_graphs use_hpu_graphs_for_inference
use_hpu_graphs_for_training disable_tensor_cache_hpu_graphs max_hpu_graphs throughput_warmup_steps adjust_throughput
pipelining_fwd_bwd profiling_warmup_steps profiling_steps profiling_warmup_steps_eval profiling_steps_eval
profiling_record_shapes profiling_with_stack attn_implementation flash_attention_recompute
flash_attention_fast_softmax sdp_on_bf16 half_precision_backend"""
IGNORED = [
    "--use_compiled_autograd",
    "--use_regional_compilation",
    "--compile_from_sec_iteration",
    "--compile_dynamic",
    "--cache_size_limit 64",
    "--inline_inbuilt_nn_modules False",
    "--allow_unspec_int_on_nn_module",
    "--use_zero3_leaf_promotion",
    "--distribution_strategy fast_ddp",
    "--ignore_eos False",
    "--non_blocking_data_copy",
    "--flash_attention_causal_mask",
]
REFUSED = ["--fp8", "--minimize_memory", "--flash_attention_fp8", "--context_parallel_size 2"]


def parsed(flags):
    words = ["--output_dir", "out", "--use_cpu", "--report_to", "none", *flags.split()]
    return HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses(words)[0]


def test_the_honoured_fields_exist_and_defaults_say_nothing(caplog):
    assert set(HONOURED.split()) <= {field.name for field in fields(GaudiTrainingArguments)}
    assert parsed("--half_precision_backend hpu_amp").device.type == "cpu"
    assert [record for record in caplog.records if record.name == "optimum_gaudi"] == []


@pytest.mark.parametrize("flag", IGNORED)
def test_a_harmless_flag_says_once_that_it_is_ignored(flag, caplog):
    parsed(flag)
    (message,) = [record.message for record in caplog.records if record.name == "optimum_gaudi"]
    assert message.startswith(f"{flag.split()[0]} has no effect: ")


@pytest.mark.parametrize("flag", [*REFUSED, "--throughput_warmup_steps -1", "--warmup_ratio 2"])
def test_a_flag_that_cannot_be_honoured_is_refused(flag):
    with pytest.raises(UsageError, match=flag.split()[0]):
        parsed(flag)


@pytest.mark.parametrize(
    ("flags", "steps"),
    [("", 0), ("--warmup_ratio 0.25", 50), ("--warmup_ratio 1", 200), ("--warmup_steps 7 --warmup_ratio 0.5", 7)],
)
def test_warmup_ratio_works_on_every_release(flags, steps):
    assert parsed(flags).get_warmup_steps(200) == steps


def test_group_by_length_works_on_every_release(tmp_path):
    args = parsed(f"--group_by_length --overwrite_output_dir --output_dir {tmp_path}")
    trainer = GaudiTrainer(
        stock_model(), None, args, pad_examples, examples([900, 800]), None, transformers.Wav2Vec2FeatureExtractor()
    )
    assert type(trainer._get_train_sampler()).__name__ == "LengthGroupedSampler"


def test_sdp_on_bf16_reaches_torch():
    parsed("--sdp_on_bf16")
    allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    assert allowed


@pytest.mark.parametrize(
    ("flags", "seconds_per_step"),
    [
        ("", (100 + 4 + 5 * 3) / 5),
        ("--throughput_warmup_steps 1", (4 + 5 * 3) / 4),
        ("--throughput_warmup_steps 1 --adjust_throughput", 1),
    ],
)
def test_throughput_leaves_out_what_the_flags_name(tmp_path, monkeypatch, flags, seconds_per_step):
    """On a clock that only the callback moves: a first step of 100 s, others of 1 s, and evaluations of 3 s."""
    clock = [0.0]
    for name in ("time", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock[0])

    class Ticks(TrainerCallback):
        def on_optimizer_step(self, args, state, *_, **__):
            clock[0] += 1 if state.global_step else 100

        def on_prediction_step(self, *_, **__):
            clock[0] += 3

    args = parsed(
        f"{flags} --max_steps 5 --eval_strategy steps --eval_steps 1 --save_strategy no --output_dir {tmp_path}"
    )
    dataset = examples([900])
    metrics = GaudiTrainer(stock_model(), None, args, pad_examples, dataset, dataset, callbacks=[Ticks]).train().metrics
    assert metrics["train_runtime"] == 119
    assert metrics["train_steps_per_second"] == pytest.approx(1 / seconds_per_step, abs=1e-3)


def test_a_gaudi_config_comes_from_the_hub_and_keeps_unknown_keys(tmp_path):
    """From a download cache laid out by hand, as the Hub client leaves it."""
    repository, values = tmp_path / "models--Habana--wav2vec2", {"use_fused_adam": True, "hmp_is_verbose": False}
    for name, content in {"refs/main": "a" * 40, f"snapshots/{'a' * 40}/gaudi_config.json": json.dumps(values)}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)
    config = GaudiConfig.from_pretrained("Habana/wav2vec2", cache_dir=str(tmp_path), local_files_only=True)
    config.save_pretrained(tmp_path)
    defaults = dict.fromkeys(["use_torch_autocast", "use_fused_clip_norm", "use_dynamic_shapes"], False)
    defaults |= {"autocast_bf16_ops": None, "autocast_fp32_ops": None}
    assert json.loads((tmp_path / "gaudi_config.json").read_text()) == defaults | values


def test_an_untested_release_warns_once_and_runs(monkeypatch, caplog):
    monkeypatch.setattr(compat, "NEWEST_TESTED", (4, 0))
    compat.warn_if_untested.cache_clear()
    adapt_transformers_to_gaudi()
    adapt_transformers_to_gaudi()
    assert caplog.text.count("is newer than 4.0") == 1
