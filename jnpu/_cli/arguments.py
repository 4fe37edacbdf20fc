"""The options that name a chip and a level, in jnpu's spelling and in atc's."""

import argparse

from .._chips.device import Device
from .._chips.files import get_soc, load_soc
from .._chips.options import FLAG, LEVEL, level_from_options
from .._chips.soc import Soc
from .._errors import ArgumentError


def add_soc_option(parser: argparse.ArgumentParser, default: str | None = "ascend910b") -> None:
    parser.add_argument(
        "--soc",
        "--soc_version",
        default=default,
        help="a chip's name, or a .toml file (default: %(default)s)",
    )


def add_device_options(parser: argparse.ArgumentParser) -> None:
    add_soc_option(parser)
    parser.add_argument("--level", type=int, help="0 to 3 (default: 0)")
    parser.add_argument("--deterministic", metavar="0|1", help="as for atc")
    parser.add_argument(
        "--deterministic_level", metavar="0..3", help="as for atc; needs --deterministic=1"
    )
    parser.add_argument("--hf32", action="store_true", help="round float32 matmul operands to HF32")
    parser.add_argument(
        "--allow-fp16", action="store_true", help="convert float32 that the cube refuses"
    )
    parser.add_argument("--hccl", metavar="false|true|strict", help="HCCL_DETERMINISTIC")


def soc_from(options: argparse.Namespace) -> Soc:
    return load_soc(options.soc) if options.soc.lower().endswith(".toml") else get_soc(options.soc)


def device_from(options: argparse.Namespace) -> Device:
    pairs = (FLAG, options.deterministic), (LEVEL, options.deterministic_level)
    given = {name: value for name, value in pairs if value is not None}
    if given and options.level is not None:
        raise ArgumentError(
            "Give --level, or --deterministic and --deterministic_level, but not both."
        )
    level = level_from_options(given) if options.level is None else options.level
    return Device(
        soc_from(options),
        level,
        hf32=options.hf32,
        allow_fp16=options.allow_fp16,
        hccl=options.hccl,
    )
