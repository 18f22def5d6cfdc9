"""`optimum-gaudi doctor`."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from .parser import Parser


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("doctor", help="show what this machine will use, and test it")
    parser.flag("json", action="store_true", help="print one JSON report, to attach to a bug")
    parser.set_defaults(run=_run)
    return parser


def _run(options: argparse.Namespace) -> int:
    from ..backends import select_backend
    from ..tools.doctor import describe_machine, run_checks

    backend = select_backend(options.device)
    machine, results = describe_machine(backend), []
    if not options.json:
        for section, entries in machine.items():
            print(f"{section}:" + "".join(f"\n  {name}: {value}" for name, value in entries.items()))
        print("checks:", flush=True)
    for result in run_checks(backend):
        results.append(result)
        if not options.json:
            print(f"  {result.status:<8}{result.name}: {result.detail}", flush=True)
    if options.json:
        print(json.dumps(machine | {"checks": [asdict(result) for result in results]}, indent=2))
    return int(any(result.status == "FAILED" for result in results))
