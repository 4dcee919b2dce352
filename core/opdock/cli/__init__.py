"""The `opdock` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import opdock
from opdock.errors import OpdockError

_COMMANDS = {
    "overview": "show in one screen what this machine has, and what opdock gains on it",
    "report": "show backends, devices, capabilities, toolchains and ops, and how to fix them",
    "build": "build ops ahead of time, into the cache or a bundle",
    "check": "check a backend's hooks, side effects and capabilities, and each op against torch",
    "bench": "check each op, then time it beside torch",
    "cache": "show, prune or clear the cache of built kernels",
    "new": "write a package with a backend, or a native op, of its own",
    "flops": "count a model's FLOPs, MACs and parameters",
    "run": "compile, run and profile, here or on another machine",
}


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviated flag, since a new flag could then break a script."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="opdock", description="Accelerators and ops for PyTorch")
    parser.add_argument("--version", action="version", version=f"opdock {opdock.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # only the chosen command pays for its imports
            module = importlib.import_module(f"opdock.cli._{name}")
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
    arguments = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a vendor's text may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.handler(arguments)
        sys.stdout.flush()
    except OpdockError as error:
        print(f"opdock: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
