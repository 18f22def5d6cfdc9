"""The flags that say how to read a corpus."""

import argparse
from typing import Any

from .parser import Parser

DATA_HELP = "a corpus folder, a manifest, or a name on the Hugging Face Hub"
STREAMS_HELP = f"{DATA_HELP}; or tar shards, or a URL"


EACH = "each"


def add_corpus_flags(parser: Parser, with_text: bool) -> None:
    parser.flag("audio_column_name", metavar="NAME", help="default: file_name, audio_filepath, audio or path")
    if with_text:
        parser.flag("text_column_name", metavar="NAME", help="default: text, sentence, transcription or transcript")
    parser.flag(
        "audio_root", metavar="DIR", help="where the audio is now, if the manifest's paths are another machine's"
    )
    channel = "use only this channel, counted from 0" + ("" if with_text else f", or {EACH} by itself")
    parser.flag("channel", type=int if with_text else _channel, metavar="N", help=f"{channel}; default: their mean")
    parser.flag(
        "layout", metavar="NAME", help="read a folder in this layout, where it is in several; default: detected"
    )
    parser.flag("encoding", metavar="E", help="of manifests and transcripts, such as cp1250; default: detected")
    parser.flag("dataset_config_name", metavar="NAME", help="the configuration of a dataset on the Hub")


def _channel(text: str) -> int | str:
    if text != EACH and not text.lstrip("-").isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor {EACH}")
    return text if text == EACH else int(text)


def read_options(options: argparse.Namespace) -> Any:
    from ..data.corpora.corpus import ReadOptions

    return ReadOptions.of_flags(dict(vars(options)), "text" if "text_column_name" in options else None)
