"""The `jnpu` command."""

import argparse
import sys
from collections.abc import Callable, Sequence

from .._errors import Error
from .._levels import measure_levels
from . import audit, chips, dumps, replay, run, selfcheck, streams
from .arguments import add_device_options, add_soc_option, soc_from
from .compilation_cache import keep_compilations
from .status import Status

Command = Callable[[argparse.Namespace], int]


def _demo(options: argparse.Namespace) -> Status:
    print(measure_levels(soc_from(options)))
    return Status.OK


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jnpu", description="Emulates the numerics of Ascend NPUs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, action: Command, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=action.__doc__ or summary)
        subparser.set_defaults(run=action)
        return subparser

    command = add("demo", _demo, "measure what each deterministic level cures")
    add_soc_option(command)

    command = add("socs", chips.list_chips, "list the chips")
    command.add_argument("--variants", action="store_true", help="list every variant")

    command = add("route", chips.show_routes, "show an operator's engine and dtype on every chip")
    chips.add_route_options(command)
    add_soc_option(command, default=None)

    command = add("run", run.run, "run a PyTorch script that was written for torch_npu")
    add_device_options(command)
    run.add_options(command)

    command = add("audit", audit.run, "name the lines of a function that break consistency")
    audit.add_options(command)
    add_device_options(command)

    command = add("compare", dumps.run, "compare two dumps: files, folders or msprobe's")
    dumps.add_options(command)

    command = add("replay", replay.run, "name the wrong calls in an msprobe dump")
    replay.add_options(command)
    add_device_options(command)

    command = add("selfcheck", selfcheck.run, "check that this host gives the shipped bits")
    command.add_argument(
        "--print", action="store_true", help="print this host's digests as JSON instead"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    try:
        with streams.utf8_stdout():
            options = _parser().parse_args(arguments)
            # A program that calls this keeps its own settings. The selfcheck tests the compiler.
            if arguments is None and options.run is not selfcheck.run:
                keep_compilations()
            return options.run(options)
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        return Status.BROKEN_PIPE
    except (Error, OSError) as error:
        print(f"jnpu: error: {error}", file=sys.stderr)
        return Status.ERROR
    except KeyboardInterrupt:
        return Status.INTERRUPTED
