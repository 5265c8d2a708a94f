"""The `stoker` command. Each module of this package is a subcommand, and imports its own needs in `run`.

It may import anything, and only `__main__` imports it.
"""

import argparse
import importlib
import pkgutil
import sys

import stoker
from stoker_protocol.system import compiled_loops


def _version() -> str:
    """The first line is the number alone, for scripts."""
    if reason := compiled_loops.why_missing():
        return f"{stoker.__version__}\nloops not compiled: {reason}. {compiled_loops.HOW_TO_COMPILE}."
    return f"{stoker.__version__}\nloops compiled"


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="stoker",
        description="Stoker keeps GPUs fed.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=_version().replace("%", "%%"))
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{name}")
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
