"""`jnpu compare A B`."""

import argparse
from pathlib import Path

from .._dumps.compare import compare_dumps
from .._dumps.entries import printable
from .._dumps.pieces import Tolerance
from .._errors import ArgumentError
from .status import Status


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dumps",
        nargs=2,
        type=Path,
        metavar="DUMP",
        help="a .npy, .npz, .safetensors or .pt file, a folder of them, or an msprobe dump",
    )
    parser.add_argument("--rtol", type=float, help="accept |a - b| <= atol + rtol * |b|")
    parser.add_argument("--atol", type=float, help="if only one is given, the other is 0")


def _tolerance(options: argparse.Namespace) -> Tolerance | None:
    if options.rtol is None and options.atol is None:
        return None
    return Tolerance(options.rtol or 0.0, options.atol or 0.0)


def run(options: argparse.Namespace) -> Status:
    """Compares two dumps tensor by tensor, bit for bit unless a tolerance is given.

    Exits with 1 if they differ, and with 2 if any tensor could not be compared.
    """
    first, second = options.dumps
    outcome = compare_dumps(first, second, _tolerance(options))
    if not outcome.is_empty:
        print(*outcome.lines(), sep="\n")
    if outcome.problems:
        count = "Nothing was" if outcome.is_empty else f"{len(outcome.problems):,} could not be"
        raise ArgumentError(f"{count} compared. {printable(outcome.problems[0])}")
    if outcome.is_empty:
        raise ArgumentError(f"Nothing was compared: {first} and {second} hold no values.")
    return Status.FOUND if outcome.differences else Status.OK
