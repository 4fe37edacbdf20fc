"""The options that name a chip and a level, in jnpu's spelling and in atc's."""

import argparse

from .._chips.device import Device
from .._chips.files import get_soc, load_soc
from .._chips.options import (
    FLAG,
    LEVEL,
    PRECISION,
    PRECISION_V2,
    level_from_options,
    precision_from_options,
)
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
    for flag in ("--precision_mode", "--precision_mode_v2"):
        parser.add_argument(flag, metavar="MODE", help="as for atc, but by default dtypes are kept")
    parser.add_argument("--hf32", action="store_true", help="round float32 matmul operands to HF32")
    parser.add_argument(
        "--allow-fp16", action="store_true", help="convert float32 that the cube refuses"
    )
    parser.add_argument("--hccl", metavar="false|true|strict", help="HCCL_DETERMINISTIC")


def soc_from(options: argparse.Namespace) -> Soc:
    if options.soc.lower().endswith(".toml"):
        return load_soc(options.soc)
    return get_soc(options.soc)


def _level_from(options: argparse.Namespace) -> int:
    atc_options = {FLAG: options.deterministic, LEVEL: options.deterministic_level}
    given = {name: value for name, value in atc_options.items() if value is not None}
    if options.level is None:
        return level_from_options(given)
    if given:
        raise ArgumentError(
            "Give --level, or --deterministic and --deterministic_level, but not both."
        )
    return options.level


def device_from(options: argparse.Namespace) -> Device:
    level = _level_from(options)
    soc = soc_from(options)
    modes = {PRECISION: options.precision_mode or "", PRECISION_V2: options.precision_mode_v2 or ""}
    return Device(
        soc,
        level,
        hf32=options.hf32,
        allow_fp16=options.allow_fp16,
        precision=precision_from_options(modes),
        hccl=options.hccl,
    )
