"""`jnpu socs` and `jnpu route`."""

import argparse
from collections.abc import Sequence

from .._chips.device import Device
from .._chips.files import get_soc, list_socs
from .._dtypes import as_dtype
from .._errors import DtypeError
from .._plan.routing import route
from .arguments import soc_from


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths)).rstrip())


def list_chips(options: argparse.Namespace) -> int:
    rows: list[Sequence[object]] = [
        ("family", "variant", "arch", "cube/vector cores", "levels", "")
    ]
    for soc in map(get_soc, list_socs(variants=options.variants)):
        cores = f"{soc.cube_cores}/{soc.vector_cores}" + " (assumed)" * (
            "cube_cores" in soc.assumed
        )
        rows.append(
            (
                soc.family,
                soc,
                soc.arch,
                cores,
                f"0-{soc.max_level}" if soc.max_level else 0,
                soc.description,
            )
        )
    _print_table(rows)
    return 0


def show_routes(options: argparse.Namespace) -> int:
    dtypes = [as_dtype(name) for name in options.dtypes]
    is_scalar = None if options.is_scalar is None else options.is_scalar == "true"
    rows: list[Sequence[object]] = [("chip", "engine", "output", "basis", "")]
    for soc in (
        [soc_from(options)]
        if options.soc
        else (soc for soc in map(get_soc, list_socs()) if soc.real)
    ):
        name = soc if options.soc else soc.family
        try:
            found = route(
                options.op, *dtypes, device=Device(soc), mode=options.mode, is_scalar=is_scalar
            )
            rows.append(
                (
                    name,
                    found.engine,
                    found.out_dtype,
                    found.basis,
                    f"Refused: {found.refusal}" if found.refusal else "",
                )
            )
        except DtypeError as error:
            rows.append((name, "-", "-", "", f"Refused: {error}"))
    _print_table(rows)
    return 0
