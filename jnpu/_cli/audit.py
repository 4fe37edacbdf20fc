"""`jnpu audit FILE:FUNCTION`."""

import argparse
import importlib.util
import inspect
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import jax

from .._audit.api import AXES, audit
from .._audit.report import Report
from .._dtypes import as_dtype
from .._errors import ArgumentError, Error, suggestion
from .arguments import device_from


def _shape(text: str) -> jax.ShapeDtypeStruct:
    match = re.fullmatch(r"(\w+)\[((?:\d+,)*\d*)\]", "".join(text.split()))
    if not match:
        raise ArgumentError(f"--input {text!r} must look like 'bf16[8,4096]'.")
    return jax.ShapeDtypeStruct(
        [int(size) for size in match[2].split(",") if size], as_dtype(match[1])
    )


def _in_axes(text: str) -> tuple[int | None, ...]:
    try:
        return tuple(
            None if part.strip().lower() == "none" else int(part)
            for part in text.strip("() ").split(",")
        )
    except ValueError:
        raise ArgumentError(f"--in-axes {text!r} must look like 'none,0'.") from None


def _levels(pairs: list[str]) -> dict[str, int]:
    try:
        return {
            scope.strip(): int(level) for scope, level in (pair.rsplit("=", 1) for pair in pairs)
        }
    except ValueError:
        raise ArgumentError(f"--scope-level {pairs} must look like 'attn=3'.") from None


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE:FUNCTION")
    parser.add_argument(
        "--input", action="append", default=[], metavar="DTYPE[SHAPE]", help="one for each argument"
    )
    parser.add_argument(
        "--in-axes", metavar="AXES", help="each argument's batch axis, such as none,0"
    )
    parser.add_argument("--check", nargs="+", type=str.lower, choices=AXES)
    parser.add_argument("--max-batch", type=int)
    parser.add_argument("--scope-level", action="append", default=[], metavar="SCOPE=LEVEL")
    parser.add_argument(
        "--host", nargs="+", metavar="PRIMITIVE", help="primitives to leave to the host"
    )
    parser.add_argument(
        "--format", type=str.lower, choices=("text", "json", "html"), default="text"
    )


def _load(target: str) -> Any:
    file, _, name = target.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"_audited_{Path(file).stem}", file)
    if not Path(file).is_file() or not spec or not spec.loader:
        raise ArgumentError(
            f"{target!r} must be FILE:FUNCTION, where FILE is a .py file that exists."
        )
    sys.path.insert(0, str(Path(file).resolve().parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        raise ArgumentError(f"{file} has no function {name!r}.{suggestion(name, vars(module))}")
    return getattr(module, name)


def _audit(options: argparse.Namespace) -> Report:
    device, args = device_from(options), [_shape(text) for text in options.input]
    flags = {"check": options.check, "max_batch": options.max_batch, "host": options.host}
    flags |= {
        "in_axes": options.in_axes and _in_axes(options.in_axes),
        "levels": _levels(options.scope_level) or None,
    }
    fn, keywords = _load(options.target), {}
    if not args:
        if any(p.default is p.empty for p in inspect.signature(fn).parameters.values()):
            raise ArgumentError(
                f"{options.target} takes arguments. Describe each, as in --input 'bf16[8,4096]'."
            )
        match fn():
            case (fn, [*args]) | (fn, [*args], _) as setup if callable(fn):
                keywords = dict(*setup[2:])
            case _:
                raise ArgumentError(
                    f"Without --input, {options.target} must return (fn, args) or (fn, args, options)."
                )
    return audit(
        fn,
        *args,
        device=device,
        **keywords | {name: value for name, value in flags.items() if value is not None},
    )


def run(options: argparse.Namespace) -> int:
    """Audits FUNCTION on the shapes given with --input. Without --input, FUNCTION is called with no arguments
    and returns (fn, args), or (fn, args, options) with options for jnpu.audit. Exits with 1 on findings."""
    try:
        report = _audit(options)
    except Error:
        raise
    except Exception as error:  # The user's code can raise anything.
        file = Path(options.target.rpartition(":")[0]).resolve()
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).resolve() == file
        ]
        where = f"\n  at {file.name}:{frames[-1].lineno}" if frames else ""
        raise ArgumentError(
            f"{options.target} raised {type(error).__name__}: {error}{where}"
        ) from None
    print(
        report
        if options.format == "text"
        else report.to_json()
        if options.format == "json"
        else report.to_html()
    )
    return int(not report.ok)
