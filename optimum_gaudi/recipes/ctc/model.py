"""The vocabulary and the model that a run starts from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...checkpoints import Checkpoint, check_new_weights, languages_of
from ...compat import adapter_weights
from ...data.corpora.screening import Finding
from ...data.text.casing import lower
from ...data.text.vocabulary import LabelEncoder, build_tokenizer, check_ctc_head, clean, list_characters
from ...data.utterance import Utterance
from ...errors import UsageError
from ...log import logger
from ..clips import Clips
from .arguments import DataArguments, ModelArguments

# Above this share of unknown characters, a vocabulary is taken to be for another language.
_MAX_UNKNOWN_SHARE = 0.01
_SPECIAL_TOKENS = ("pad_token", "unk_token", "word_delimiter_token")


def load_model(
    checkpoint: Checkpoint, clips: Clips, arguments: ModelArguments, data: DataArguments, output: Path
) -> tuple[Any, LabelEncoder]:
    """The model to train on `clips`, and the encoder of its labels."""
    config = checkpoint.config("ctc")
    head = checkpoint.port(config).head("ctc")
    language, had_adapters = arguments.target_language, getattr(config, "adapter_attn_dim", None)
    head.configure(config, arguments.config_overrides())
    if language:
        head.check_attention_adapters(config)
    if language and not (had_adapters or arguments.adapter_attn_dim):
        raise UsageError(f"{checkpoint.name} has no attention adapters. Add some with --adapter_attn_dim 16.")
    # The languages of one folder share their tokenizer's settings.
    earlier = Checkpoint(str(output)).tokenizer() if language and any(output.glob("adapter.*.safetensors")) else None
    if earlier and languages_of(earlier):
        data = replace(data, **{name: getattr(earlier, name) for name in _SPECIAL_TOKENS})
    encoder, new_head = _choose_vocabulary(checkpoint, config, clips, arguments, data)
    if clips.rules > 1:
        leave_out_unspelled(clips, encoder)
    tokenizer = encoder.tokenizer
    if earlier and languages_of(earlier):
        tokenizer.vocab = earlier.vocab | tokenizer.vocab
    if new_head:
        config.vocab_size = len(tokenizer)
    if new_head or language:
        config.update({name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")})

    model, missing = checkpoint.model("ctc", config, new_head=new_head)
    check_new_weights(checkpoint, model, missing)
    if language and not new_head:
        checkpoint.load_adapter(model, language)
    check_ctc_head(model.config, tokenizer, checkpoint.name)
    if language:
        model.requires_grad_(False)
        for parameter in adapter_weights(model).values():
            parameter.requires_grad_()
    elif arguments.freeze_feature_encoder:
        model.freeze_feature_encoder()
    return model, encoder


def leave_out_unspelled(clips: Clips, encoder: LabelEncoder) -> None:
    """Or the model would learn to write the unknown token."""
    remedy = "Spell those out, or use --vocabulary build or --chars_to_ignore."
    clips.leave_out_unasked(outside_the_vocabulary(clips.train, encoder), remedy)


def outside_the_vocabulary(clips: Sequence[Utterance], encoder: LabelEncoder) -> Iterator[Finding]:
    for clip in clips:
        if unknown := encoder.unknown_in(clip.text or "", clip.language):
            yield Finding(clip, "with characters outside the vocabulary", f"{list_characters(unknown)}.")


def _choose_vocabulary(
    checkpoint: Checkpoint, config: Any, clips: Clips, arguments: ModelArguments, data: DataArguments
) -> tuple[LabelEncoder, bool]:
    """The label encoder, and whether it needs a new CTC head."""
    ignored = data.ignored_characters
    # Pretrained-only checkpoints often carry a vocab.json, but no head that was trained for it.
    has_head = not config.architectures or checkpoint.port(config).has_head(config, "ctc")
    own = checkpoint.tokenizer() if has_head and checkpoint.has_vocabulary() else None
    language, source = arguments.target_language, arguments.tokenizer_name_or_path
    if language:
        own = checkpoint.tokenizer(language) if own and language in languages_of(own) else None
    if source and arguments.vocabulary == "build":
        raise UsageError("--vocabulary build and --tokenizer_name_or_path contradict each other. Drop one of them.")
    tokenizer = replace(checkpoint, name=source).tokenizer(language) if source else own
    new_head = arguments.vocabulary == "build" or own is None or own.get_vocab() != tokenizer.get_vocab()  # type: ignore[union-attr]
    if new_head and not clips.train:
        raise UsageError(f"{checkpoint.name} has no trained CTC head for this vocabulary. Add --do_train.")

    if tokenizer is None or arguments.vocabulary == "build":
        texts = (lower(clean(clip.text or "", ignored), clip.language or language) for clip in clips.train)
        tokenizer = build_tokenizer(texts, ignored, data.pad_token, data.unk_token, data.word_delimiter_token, language)
        why = "as asked" if arguments.vocabulary == "build" else "as the checkpoint has none"
        logger.info("Vocabulary: built %d tokens from the training text, %s; the CTC head is new.", len(tokenizer), why)
        return LabelEncoder(tokenizer, ignored), True

    encoder = LabelEncoder(tokenizer, ignored)
    coverage = encoder.coverage((clip.text or "" for clip in clips.typical), (clip.language for clip in clips.typical))
    if coverage.unknown_share > _MAX_UNKNOWN_SHARE:
        raise UsageError(
            f"The vocabulary of {source or checkpoint.name} lacks {coverage.unknown_share:.1%} of the training "
            f"text's characters: {list_characters(coverage.unknown)}. Use --vocabulary build, or --chars_to_ignore."
        )
    head = "the CTC head is new" if new_head else "the CTC head is the checkpoint's"
    logger.info("Vocabulary: kept the %d tokens of %s; %s.", len(tokenizer), source or checkpoint.name, head)
    if coverage.unknown:
        logger.info("Not in the vocabulary: %s.", list_characters(coverage.unknown))
    if coverage.dropped_punctuation:
        logger.warning("Not in the vocabulary, so dropped: %s.", list_characters(coverage.dropped_punctuation))
    return encoder, new_head
