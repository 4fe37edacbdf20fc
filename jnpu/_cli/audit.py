"""`jnpu audit FILE:FUNCTION`."""

import argparse
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from .._audit.api import audit
from .._audit.render import AXES
from .._audit.report import Report
from .._dtypes import as_dtype
from .._errors import ArgumentError, Error, suggestion
from .arguments import device_from
from .status import Status
from .streams import stdout_to_stderr

Function = Callable[..., Any]


def _shape(text: str) -> jax.ShapeDtypeStruct:
    without_spaces = "".join(text.split())
    match = re.fullmatch(r"(?P<dtype>\w+)\[(?P<sizes>(?:\d+,)*\d*)\]", without_spaces)
    if not match:
        raise ArgumentError(f"--input {text!r} must look like 'bf16[8,4096]'.")
    shape = [int(size) for size in match["sizes"].split(",") if size]
    return jax.ShapeDtypeStruct(shape, as_dtype(match["dtype"]))


def _axes(flag: str, text: str | None) -> tuple[int | None, ...] | None:
    if text is None:
        return None
    parts = [part.strip().lower() for part in text.strip("(), ").split(",")]
    try:
        return tuple(None if part == "none" else int(part) for part in parts)
    except ValueError:
        raise ArgumentError(f"{flag} {text!r} must look like 'none,0'.") from None


def _levels(pairs: list[str]) -> dict[str, int]:
    levels = {}
    try:
        for pair in pairs:
            scope, level = pair.rsplit("=", 1)
            levels[scope.strip()] = int(level)
    except ValueError:
        raise ArgumentError(f"--scope-level {pairs} must look like 'attn=3'.") from None
    return levels


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE:FUNCTION")
    parser.add_argument(
        "--input", action="append", default=[], metavar="DTYPE[SHAPE]", help="one for each argument"
    )
    parser.add_argument(
        "--in-axes", metavar="AXES", help="each argument's batch axis, such as none,0"
    )
    parser.add_argument("--length-axes", metavar="AXES", help="each argument's axis of tokens")
    parser.add_argument("--check", nargs="+", type=str.lower, choices=AXES)
    parser.add_argument("--max-batch", type=int)
    parser.add_argument("--max-length", type=int)
    parser.add_argument("--scope-level", action="append", default=[], metavar="SCOPE=LEVEL")
    parser.add_argument(
        "--host", nargs="+", metavar="PRIMITIVE", help="primitives to leave to the host"
    )
    parser.add_argument(
        "--format", type=str.lower, choices=("text", "json", "html"), default="text"
    )


def _keywords(options: argparse.Namespace) -> dict[str, Any]:
    """The options of `jnpu.audit` that the command line sets."""
    keywords = {
        "check": options.check,
        "max_batch": options.max_batch,
        "host": options.host,
        "in_axes": _axes("--in-axes", options.in_axes),
        "length_axes": _axes("--length-axes", options.length_axes),
        "max_length": options.max_length,
        "levels": _levels(options.scope_level) or None,
    }
    return {name: value for name, value in keywords.items() if value is not None}


def _load(target: str) -> Function:
    file, _, name = target.rpartition(":")
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"_audited_{path.stem}", file)
    if not path.is_file() or not spec or not spec.loader:
        raise ArgumentError(
            f"{target!r} must be FILE:FUNCTION, where FILE is a .py file that exists."
        )
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, its neighbours import.
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    fn = getattr(module, name, None)
    if not callable(fn):
        raise ArgumentError(f"{file} has no function {name!r}.{suggestion(name, vars(module))}")
    return fn


def _call_setup(setup: Function, target: str) -> tuple[Function, Sequence[Any], dict[str, Any]]:
    """Calls a function that returns what to audit: a function, its arguments and any options."""
    parameters = inspect.signature(setup).parameters.values()
    if any(parameter.default is parameter.empty for parameter in parameters):
        raise ArgumentError(
            f"{target} takes arguments. Describe each, as in --input 'bf16[8,4096]'."
        )
    match setup():
        case (fn, [*args]) if callable(fn):
            return fn, args, {}
        case (fn, [*args], keywords) if callable(fn):
            return fn, args, dict(keywords)
    raise ArgumentError(f"Without --input, {target} must return (fn, args) or (fn, args, options).")


def _audit(options: argparse.Namespace) -> Report:
    device = device_from(options)
    args: Sequence[Any] = [_shape(text) for text in options.input]
    keywords = _keywords(options)
    fn = _load(options.target)
    if not args:
        fn, args, defaults = _call_setup(fn, options.target)
        keywords = defaults | keywords
    return audit(fn, *args, device=device, **keywords)


def _failure(error: BaseException, target: str) -> str:
    """Says what the audited code did, and on which line of its file."""
    if isinstance(error, SystemExit):
        message = f"{target} called sys.exit({error.code!r}), so nothing was audited."
    else:
        message = f"{target} raised {type(error).__name__}: {error}"
    file, _, _ = target.rpartition(":")
    path = Path(file).resolve()
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).resolve() == path:
            return f"{message}\n  at {path.name}:{frame.lineno}"
    return message


def run(options: argparse.Namespace) -> Status:
    """Audits FUNCTION on the shapes given with --input. Without --input, FUNCTION is called with no
    arguments and returns (fn, args), or (fn, args, options) with options for jnpu.audit. What the
    audited code prints goes to stderr. Exits with 1 on findings."""
    with stdout_to_stderr():
        try:
            report = _audit(options)
        except (Error, KeyboardInterrupt):
            raise
        except BaseException as error:  # The user's code can raise anything, even SystemExit.
            raise ArgumentError(_failure(error, options.target)) from None

    if options.format == "json":
        print(report.to_json())
    elif options.format == "html":
        print(report.to_html())
    else:
        print(report)
    return Status.OK if report.ok else Status.FOUND
