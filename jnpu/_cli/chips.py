"""`jnpu socs` and `jnpu route`."""

import argparse
from collections.abc import Sequence

from .._chips.device import Device
from .._chips.files import get_soc, list_socs
from .._chips.soc import Soc
from .._dtypes import as_dtype
from .._errors import DtypeError
from .._plan.lookup import route
from .arguments import soc_from
from .status import Status

Row = Sequence[object]


def _print_table(header: Row, rows: Sequence[Row]) -> None:
    table = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table)]
    for row in table:
        padded = [cell.ljust(width) for cell, width in zip(row, widths)]
        print("  ".join(padded).rstrip())


def _chip_row(soc: Soc) -> Row:
    cores = f"{soc.cube_cores}/{soc.vector_cores}"
    if "cube_cores" in soc.assumed:
        cores += " (assumed)"
    levels = f"0-{soc.max_level}" if soc.max_level else "0"
    return soc.family, soc, soc.arch, cores, levels, soc.description


def list_chips(options: argparse.Namespace) -> Status:
    rows = [_chip_row(get_soc(name)) for name in list_socs(variants=options.variants)]
    _print_table(("family", "variant", "arch", "cube/vector cores", "levels", ""), rows)
    return Status.OK


def add_route_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP")
    parser.add_argument("dtypes", nargs="+", metavar="DTYPE")
    parser.add_argument("--mode", type=int, help="real_div's mode")
    parser.add_argument(
        "--is-scalar",
        "--is_scalar",
        type=str.lower,
        choices=("true", "false"),
        help="real_div's is_scalar",
    )


def show_routes(options: argparse.Namespace) -> Status:
    dtypes = [as_dtype(name) for name in options.dtypes]
    is_scalar = None if options.is_scalar is None else options.is_scalar == "true"

    def row(name: str, soc: Soc) -> Row:
        try:
            found = route(
                options.op, *dtypes, device=Device(soc), mode=options.mode, is_scalar=is_scalar
            )
        except DtypeError as error:
            return name, "-", "-", "", f"Refused: {error}"
        note = f"Refused: {found.refusal}" if found.refusal else ""
        return name, found.engine, found.out_dtype, found.basis, note

    if options.soc:
        soc = soc_from(options)
        rows = [row(str(soc), soc)]
    else:
        rows = [row(soc.family, soc) for soc in map(get_soc, list_socs()) if soc.real]
    _print_table(("chip", "engine", "output", "basis", ""), rows)
    return Status.OK
