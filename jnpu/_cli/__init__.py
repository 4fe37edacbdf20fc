"""The `jnpu` command. It exits with 0, with 1 for findings or differences, and with 2 for an error."""

import argparse
import sys
from collections.abc import Callable, Sequence

from .._errors import Error
from .._levels import measure_levels
from . import audit, chips, dumps, selfcheck
from .arguments import add_device_options, add_soc_option, soc_from


def _demo(options: argparse.Namespace) -> int:
    print(measure_levels(soc_from(options)))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jnpu", description="Emulates the numerics of Ascend NPUs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[argparse.Namespace], int], summary: str
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=run.__doc__ or summary)
        subparser.set_defaults(run=run)
        return subparser

    add_soc_option(command("demo", _demo, "measure what each deterministic level cures"))
    socs = command("socs", chips.list_chips, "list the chips")
    socs.add_argument("--variants", action="store_true", help="list every variant")
    route = command("route", chips.show_routes, "show an operator's engine and dtype on every chip")
    route.add_argument("op", metavar="OP")
    route.add_argument("dtypes", nargs="+", metavar="DTYPE")
    route.add_argument("--mode", type=int, help="real_div's mode")
    route.add_argument(
        "--is-scalar",
        "--is_scalar",
        type=str.lower,
        choices=("true", "false"),
        help="real_div's is_scalar",
    )
    add_soc_option(route, default=None)
    auditing = command(
        "audit", audit.run, "name the lines of a JAX function that break consistency"
    )
    audit.add_options(auditing)
    add_device_options(auditing)
    compare = command(
        "compare", dumps.run, "compare two .npy, .npz or .safetensors dumps bit for bit"
    )
    compare.add_argument("files", nargs=2, metavar="FILE")
    check = command("selfcheck", selfcheck.run, "check that this host gives the shipped bits")
    check.add_argument(
        "--print", action="store_true", help="print this host's digests as JSON instead"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except Error as error:
        print(f"jnpu: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
