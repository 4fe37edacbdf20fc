"""`jnpu replay DUMP`."""

import argparse

from .._dumps.replay import replay
from .._errors import ArgumentError
from .arguments import device_from
from .status import Status


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", metavar="DUMP", help="the folder of a dump, a step or a rank")
    parser.add_argument(
        "--compatible", action="store_true", help="the card ran with use_compatible_impl(True)"
    )
    parser.add_argument("--all", action="store_true", help="list every call, with its verdict")


def run(options: argparse.Namespace) -> Status:
    """Runs each forward call of an msprobe dump again on the emulated chip, and judges its result.

    Exits with 1 if one is wrong, and with 2 if the dump is damaged or nothing could be replayed.
    """
    result = replay(options.dump, device=device_from(options), compatible=options.compatible)
    if options.all:
        print(*result, sep="\n", end="\n\n")
    print(result)
    if result.problem:
        raise ArgumentError(result.problem)
    return Status.OK if result.ok else Status.FOUND
