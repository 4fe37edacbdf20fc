"""`jnpu run script.py`."""

import argparse
import collections
import contextlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from .. import npu
from .._audit.api import MAX_BATCH_LIMIT
from .._audit.one_run import Seen, audit_run
from .._errors import ArgumentError, whole_number
from .._from_torch import torch_side
from .._source import is_inside
from .._values.overflows import Overflows, OverflowWatcher
from .arguments import device_from
from .status import Status


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--key", type=int, help="names the run (default: a random one, as on a card)"
    )
    parser.add_argument("--audit", action="store_true", help="report on the script's launches")
    parser.add_argument("--overflows", action="store_true", help="list the ops that overflow")
    parser.add_argument("--max-rows", type=int, default=4096, help="for --audit (default: 4096)")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def _install(options: argparse.Namespace) -> None:
    """Only the options that were given replace torch_npu's defaults."""
    device = device_from(options)
    given = {"hf32": device.hf32, "allow_fp16": device.allow_fp16, "hccl": device.hccl}
    keywords: dict[str, Any] = {name: value for name, value in given.items() if value}
    if options.precision_mode or options.precision_mode_v2:
        keywords["precision"] = device.precision
    npu.install(device.soc, options.key, level=device.level, **keywords)


def _print_failure(error: BaseException) -> None:
    """As Python would, without the frames of this command."""
    frames = error.__traceback__
    while frames and _is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def _is_ours(file: str) -> bool:
    return is_inside(file, "jnpu") or file == runpy.run_path.__code__.co_filename


def _run_script(script: str, arguments: list[str]) -> int:
    """Its exit status."""
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception as error:
        _print_failure(error)
        return 1
    return 0


def run(options: argparse.Namespace) -> int:
    """Runs a PyTorch script as python would, with the chip as its "npu" device and torch_npu
    importable. jnpu writes only to stderr. With --audit or --overflows, findings turn an exit
    status of 0 into 1."""
    if not Path(options.script).is_file():
        raise ArgumentError(f"There is no script {options.script!r}.")
    max_rows = whole_number("--max-rows", options.max_rows, least=2, most=MAX_BATCH_LIMIT)
    _install(options)
    session = torch_side("session").current()
    watcher = OverflowWatcher()
    with contextlib.ExitStack() as stack:
        if options.audit:
            seen = stack.enter_context(torch_side("recording").recording())
        if options.overflows:
            stack.enter_context(torch_side("watching").watching_the_card(watcher))
        status = _run_script(options.script, options.arguments)
    sys.stdout.flush()
    if session.races_run and options.key is None:
        print(f"jnpu: some ops raced. --key {npu.key()} repeats this run.", file=sys.stderr)
    verdicts = []
    if options.overflows:
        verdicts.append(_report_overflows(watcher.found()))
    if options.audit:
        verdicts.append(_report_audit(Path(options.script).name, seen, max_rows))
    return status or max(verdicts, default=Status.OK)


def _report_overflows(found: Overflows) -> Status:
    if not found.headroom:
        print("jnpu: the script computed no floats on the NPU.", file=sys.stderr)
        return Status.ERROR
    print(found, file=sys.stderr)
    return Status.FOUND if found else Status.OK


def _report_audit(name: str, seen: collections.Counter[Seen], max_rows: int) -> Status:
    if not seen:
        print(
            "jnpu: the script added up nothing on the NPU, so nothing was audited.", file=sys.stderr
        )
        return Status.ERROR
    last_device = next(reversed(seen)).launch.device
    report = audit_run(name, last_device, seen, max_rows)
    print(report, file=sys.stderr)
    return Status.OK if report.ok else Status.FOUND
