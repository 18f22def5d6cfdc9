"""The wav2vec2 command lines of optimum-habana's READMEs."""

import shlex

import pytest
from simulated_gaudi.settings import is_lazy
from transformers import HfArgumentParser, Wav2Vec2ForCTC

from optimum_gaudi import GaudiTrainingArguments
from optimum_gaudi.cli.finetune import parse
from optimum_gaudi.errors import UsageError

from ...helpers import tiny_config

ALL = "--output_dir out --overwrite_output_dir --use_habana --do_eval --gaudi_config_name Habana/wav2vec2"
CTC = f"""{ALL} --model_name_or_path facebook/wav2vec2-large-lv60 --dataset_name librispeech_asr
--dataset_config_name clean --train_split_name train.100 --eval_split_name validation --preprocessing_num_workers 64
--dataloader_num_workers 8 --text_column_name text --chars_to_ignore '",?.!-;:\u201c%\u2018\u201d' --use_lazy_mode
--sdp_on_bf16 --trust_remote_code True"""
CTC_TRAINING = f"""{CTC} --do_train --num_train_epochs 3 --per_device_train_batch_size 4 --learning_rate 3e-4
--warmup_steps 500 --layerdrop 0.0 --freeze_feature_encoder --throughput_warmup_steps 3
--attn_implementation gaudi_fused_sdpa"""
GRAPHS = "--bf16 --use_hpu_graphs_for_training --use_hpu_graphs_for_inference"

CLASSIFY = f"{ALL} --remove_unused_columns False --throughput_warmup_steps 3 --bf16"
CLASSIFY_TRAINING = """--do_train --warmup_ratio 0.1 --num_train_epochs 5 --sdp_on_bf16
--attn_implementation gaudi_fused_sdpa"""
KEYWORDS = f"""{CLASSIFY} --per_device_eval_batch_size 256 --dataloader_num_workers 4 --use_lazy_mode
--use_hpu_graphs_for_inference"""
LANGUAGES = f"""{CLASSIFY} {CLASSIFY_TRAINING} --learning_rate 3e-4 --per_device_train_batch_size 16
--per_device_eval_batch_size 32 --seed 0 --use_lazy_mode False --torch_compile --torch_compile_backend hpu_backend"""

lazy = pytest.mark.skipif(not is_lazy(), reason="these commands ask for lazy mode")


@lazy
@pytest.mark.parametrize(
    "flags",
    [
        f"{CTC_TRAINING} {GRAPHS}",
        f"{CTC_TRAINING} {GRAPHS} --per_device_eval_batch_size 8",
        f"{CTC_TRAINING} --per_device_eval_batch_size 8 --deepspeed zero_2.json",
        f"{CTC} --bf16 --use_hpu_graphs_for_inference",
    ],
    ids=["one card", "eight cards", "deepspeed", "inference"],
)
def test_the_ctc_commands_parse(flags, monkeypatch):
    if "--deepspeed" in flags:  # The rest of its set-up needs DeepSpeed itself.
        monkeypatch.setattr("transformers.TrainingArguments.__post_init__", lambda _: None)
        monkeypatch.setattr("optimum_gaudi.training.arguments.check_sharding", lambda _: None)
    _, data, args = parse(shlex.split(flags))
    assert (args.use_habana, args.use_lazy_mode, args.overwrite_output_dir) == (True, True, True)
    assert (len(data.ignored_characters), args.is_sharded) == (12, "--deepspeed" in flags)


def test_the_training_flags_of_the_classification_commands_parse():
    keywords = f"{KEYWORDS} {CLASSIFY_TRAINING} --learning_rate 3e-5 --seed 27 --use_hpu_graphs_for_training"
    for flags in (KEYWORDS, keywords) if is_lazy() else (LANGUAGES,):
        (args,) = HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses(flags.split())
        assert args.get_warmup_steps(200) == (20 if args.do_train else 0)
        assert bool(args.torch_compile) != is_lazy()


def test_constructing_the_arguments_applies_the_adapter():
    assert type(Wav2Vec2ForCTC(tiny_config())) is Wav2Vec2ForCTC
    GaudiTrainingArguments("out", use_habana=True)
    assert type(Wav2Vec2ForCTC(tiny_config())).__module__.startswith("optimum_gaudi")


@pytest.mark.parametrize("name", ["fp16", "fp16_full_eval", "tf32"])
def test_precisions_that_the_card_lacks_are_refused(name):
    with pytest.raises(UsageError, match="Use --bf16"):
        GaudiTrainingArguments("out", **{name: True})


def test_quant_config_is_refused_in_training(monkeypatch):
    monkeypatch.setenv("QUANT_CONFIG", "maxabs.json")
    with pytest.raises(UsageError, match="QUANT_CONFIG asks for FP8 inference, and does not apply to training"):
        GaudiTrainingArguments("out")


@lazy
def test_the_deprecated_graph_flag_still_works():
    with pytest.warns(FutureWarning, match="use_hpu_graphs_for_inference"):
        assert GaudiTrainingArguments("out", use_hpu_graphs=True).use_hpu_graphs_for_inference
