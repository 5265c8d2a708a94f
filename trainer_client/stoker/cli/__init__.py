"""The `stoker` command."""

import argparse
import sys

import stoker
from stoker.cli import check, worker


def main() -> int:
    parser = argparse.ArgumentParser(prog="stoker", description="Stoker keeps GPUs fed.")
    parser.add_argument("--version", action="version", version=stoker.__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in (("worker", worker), ("connect", check)):
        summary = (module.__doc__ or "").partition("\n")[0]
        epilog = "The token comes from STOKER_TOKEN, or from the file STOKER_TOKEN_FILE."
        command = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    args = parser.parse_args()
    try:
        status: int = args.run(args)
    except stoker.StokerError as error:
        print(f"{args.parser.prog}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
