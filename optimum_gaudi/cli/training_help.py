"""The main flags of each training command. Listing all of them needs torch, and so takes seconds."""

_SHARED = """
data:
  --dataset_name DATA             a corpus folder, a manifest, tar shards, a URL or a name on the Hub; repeat it to mix
  --dataset_weights W...          each one's share of the audio; default: by its size
  --streaming                     read it while training; default: for tar shards and URLs
  --validation_split_percentage P hold out this share: whole speakers, else recordings, else clips
  --train_split_name S            a split, several joined with +, or all; default: train
  --eval_split_name S             default: the test or validation split
  --audio_column_name NAME        default: file_name, audio_filepath, audio or path
  --audio_root DIR                where the audio is now, if the manifest's paths are another machine's
  --encoding E                    of manifests and transcripts, such as cp1250; default: detected
  --preprocessing_only            check the corpus, report its buckets, and stop

training:
  --output_dir DIR                gets the model, its checkpoints and all_results.json
  --overwrite_output_dir          replace a run that the folder holds
  --resume_from_checkpoint [DIR]  continue it; with no DIR from the newest whole checkpoint, if there is any
  --max_steps N                   or --num_train_epochs N; default: 3 epochs
  --learning_rate X               with --warmup_steps N or --warmup_ratio X
  --per_device_train_batch_size N default: 8; with --gradient_accumulation_steps N
  --batch_seconds S               or as many clips as hold this much padded audio
  --max_graphs N                  most batch shapes; default: 8
  --workers N                     processes that make batches; default: one per core
  --bf16 [False]                  default: where the device has it natively
  --gradient_checkpointing        less memory, more time
  --eval_strategy steps|epoch     evaluate during training; with --eval_steps N
  --load_best_model_at_end        keep the best checkpoint
  --early_stopping_patience N     and stop after N evaluations without a new best
  --report_to tensorboard

device:
  --device auto|hpu|cuda|cpu      default: the best one present
  --hpu_mode lazy|eager           lazy replays HPU graphs; eager uses torch.compile
  --cuda_graphs                   on a GPU, replay CUDA graphs
  --recipe_cache_dir DIR          keep the card's compiled recipes between runs
"""
_MODEL = """
  --model_name_or_path M          a checkpoint folder, or a name on the Hub
  --lora_rank R                   train LoRA matrices instead of the whole model
  --freeze_batch_norm False       learn batch norm's statistics anew; default: keep those it has
  --speed_factors X...            play each clip at one of these speeds, such as 0.9 1 1.1
  --noise_dir DIR                 mix noise into half of the clips; with --noise_snr LOW HIGH, default: 0 20
  --rir_dir DIR                   give half of the clips a room response"""
_TEXT = """
  --text_column_name NAME         default: text, sentence, transcription or transcript
  --max_duration_in_seconds S     leave longer clips out of training"""
_OWN = {
    "finetune": f"""{_MODEL}{_TEXT}
  --vocabulary auto|build         auto keeps the checkpoint's if it has one
  --chars_to_ignore CHARS         delete these from every transcript
  --mask_time_prob X              SpecAugment; default: 0.05
  --head_only_steps N             at first update only the head
  --target_language CODE          train only this language's MMS adapters""",
    "finetune-seq2seq": f"""{_MODEL}{_TEXT}
  --language L                    default: the checkpoint's, else detected
  --task transcribe|translate
  --do_lower_case True|False      default: under finetune, only for a corpus in capitals
  --timestamp_share X             of the clips, whose labels have timestamps; default: under finetune, 0.5
  --freeze_encoder                train only the decoder
  --generation_max_length N       in evaluation""",
    "train-classifier": f"""{_MODEL}
  --label_column_name NAME        default: label, class or category; without a manifest, the folder
  --max_length_seconds S          crop longer clips; default: 20
  --use_weighted_layer_sum        classify a learnt sum of all layers
  --head_only_steps N             at first update only the head""",
    "pretrain": """
  --config_name FILE              start from scratch with this config
  --model_name_or_path M          or go on from this checkpoint
  --mask_time_prob X              default: 0.65, in spans of --mask_time_length N frames
  --num_negatives N               distractors per masked frame
  --max_duration_in_seconds S     cut longer recordings into pieces; default: 15""",
}


def main_flags(command: str, summary: str) -> str:
    usage = f"usage: optimum-gaudi {command} [FLAGS.json] FLAGS\n\n{summary}"
    return f"{usage}\n\nmodel and task:{_OWN[command]}\n{_SHARED}\n--help_all lists every flag."
