"""The `fused-ce` command. With no arguments, it prints the status."""

import argparse
import sys

from .. import __version__
from .._bench import command as bench
from . import check, status, tune

COMMANDS = {"status": status, "check": check, "tune": tune, "bench": bench}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("fused-ce", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    choices = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        about = module.__doc__
        module.add_arguments(choices.add_parser(name, help=about, description=about))
    options = parser.parse_args((sys.argv[1:] if arguments is None else arguments) or ["status"])
    return COMMANDS[options.command].run(options, choices.choices[options.command])
