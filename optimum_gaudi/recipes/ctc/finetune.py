"""CTC fine-tuning, from a corpus and a checkpoint to a new checkpoint and its scores."""

from collections.abc import Sequence
from pathlib import Path

from transformers import Wav2Vec2Processor, set_seed

from ...checkpoints import Checkpoint
from ...data.batching.loading import SpeechDataset
from ...data.utterance import Utterance
from ...errors import UsageError
from ...training.arguments import GaudiTrainingArguments
from ...training.ctc import CTCTrainer
from ..clips import limit_durations, select_clips
from ..lora import with_lora
from ..model_card import RunDescription
from ..output_folder import check_output_folder
from ..run import announce, run
from .arguments import DataArguments, ModelArguments
from .labels import unalignable
from .model import load_model, save_adapter


def train(model_args: ModelArguments, data_args: DataArguments, args: GaudiTrainingArguments) -> dict[str, float]:
    """Train and evaluate as the arguments say. Returns the metrics that all_results.json also holds."""
    check_output_folder(Path(args.output_dir), args.overwrite_output_dir, args.resume_from_checkpoint)
    if model_args.target_language and args.is_sharded:
        raise UsageError("--target_language cannot be used with FSDP or DeepSpeed. Use DDP: there is little to shard.")
    clips = select_clips(data_args, data_args.read_options(cache_dir=model_args.cache_dir), args)
    limit_durations(clips, data_args.min_duration_in_seconds, data_args.max_duration_in_seconds)

    set_seed(args.seed)
    checkpoint = Checkpoint(model_args.model_name_or_path, model_args.cache_dir, data_args.token)
    model, encoder = load_model(checkpoint, [clip.text or "" for clip in clips.train], model_args, data_args)
    extractor = checkpoint.feature_extractor()
    labels = {id(clip): encoder.encode(clip.text or "") for clip in clips.train + clips.evaluation}
    clips.leave_out(
        unalignable(clips.train, [labels[id(c)] for c in clips.train], model.config, extractor.sampling_rate)
    )

    def dataset(part: Sequence[Utterance]) -> SpeechDataset | None:
        targets = [labels[id(clip)] for clip in part]
        return SpeechDataset(part, extractor.sampling_rate, extractor.do_normalize, targets) if part else None

    train_set, eval_set = dataset(clips.train), dataset(clips.evaluation)
    if not announce(clips, train_set, eval_set, data_args, args):
        return {}

    trainer = CTCTrainer(
        model=with_lora(model, model_args, ["lm_head"], args.is_sharded),
        args=args,
        train_dataset=train_set,
        eval_dataset=eval_set,
        processing_class=Wav2Vec2Processor(feature_extractor=extractor, tokenizer=encoder.tokenizer),
        ignored_characters=encoder.ignored,
    )
    metrics = run(trainer, clips, RunDescription("automatic-speech-recognition", checkpoint.name, data_args.source))
    if model_args.target_language and train_set is not None and args.should_save:
        save_adapter(model, model_args.target_language, Path(args.output_dir))
    return metrics
