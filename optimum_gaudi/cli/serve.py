"""`optimum-gaudi serve`."""

import argparse
import os
from dataclasses import replace
from typing import Any

from ..errors import UsageError, import_extra
from ..inference.options import CHANNELS, TEXT, CueOptions
from ..server.settings import KEY_VARIABLE, Settings
from .model_flags import add_flags, add_model_flags, keywords_of, sole_model
from .parser import Parser

_LIMITS = {
    "max_upload_mb": (float, "a larger request gets 413"),
    "max_audio_seconds": (float, "longer audio gets 400"),
    "max_queue": (int, "with so many requests under way, the next gets 429"),
    "max_sessions": (int, "with so many live sessions, the next gets 429"),
    "max_idle_seconds": (float, "a live session that sends nothing for so long is closed"),
    "delta_seconds": (float, "the least speech between two deltas of a live turn; 0 for one at its end"),
}


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("serve", help="transcribe uploads and live audio, for OpenAI's and OPEA's clients")
    parser.flag(
        "host", default=Settings.host, help="0.0.0.0 admits other machines, and needs a key; default: %(default)s"
    )
    parser.flag("port", type=int, default=Settings.port, help="default: %(default)s")
    parser.flag("api_key", metavar="KEY", help=f"what clients must send; default: {KEY_VARIABLE}, else none")
    parser.flag("allow_keyless", action="store_true", help="admit other machines although there is no key")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.flag("allowed_hosts", metavar="NAME", help="DNS names under which it answers without a key", **several)
    parser.flag("allowed_origins", metavar="URL", help="sites whose web pages may use it; default: none", **several)
    for name, (kind, meaning) in _LIMITS.items():
        parser.flag(
            name, type=kind, default=getattr(Settings, name), metavar="N", help=f"{meaning}; default: %(default)s"
        )
    add_model_flags(parser, TEXT)
    add_flags(parser, TEXT, CueOptions)
    parser.set_defaults(run=_run)
    return parser


def _run(options: argparse.Namespace) -> None:
    key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key
    passed_on = {
        name: getattr(options, name) for name in (*_LIMITS, "allow_keyless", "allowed_hosts", "allowed_origins")
    }
    settings = Settings(sole_model(options), options.host, options.port, key, **passed_on)
    settings = replace(settings, cues=CueOptions().updated(keywords_of(options)))
    if getattr(options, "speakers", CHANNELS) != CHANNELS:
        raise UsageError("An upload has no name that an RTTM file could give. Say --speakers channels, or drop it.")
    for package in ("fastapi", "uvicorn", "python_multipart", "prometheus_client", "langcodes", "websockets"):
        import_extra(package, "serve", "The server")
    from ..jobs.commands import model_of
    from ..server.service import Service

    model = model_of(settings.model, keywords_of(options))
    Service(settings).run(model.recognizer)
