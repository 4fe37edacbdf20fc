"""`jnpu.replay`: judges each call of one msprobe dump against the emulated chip."""

import functools
import os
import re
from pathlib import Path

from .._chips.device import Device
from .._errors import ArgumentError
from .._from_torch import torch_side
from . import folders, msprobe
from .entries import UnreadableError, printable, reading
from .verdicts import Replay, ReplayedCall

MOST_ELEMENTS_IN_A_CALL = 2**28

_FORWARD = re.compile(r"(?P<op>.+)\.\d+\.forward")
_IN_PLACE = re.compile(r".*[^_]_|.*\.__i(add|sub|mul|truediv|div|pow|and|or|xor)__|.*\.__setitem__")
_RANDOM = re.compile(r".*\.(rand\w*|bernoulli|multinomial|normal|poisson|gumbel_softmax)")


def _op_of(name: str) -> str:
    if name.startswith(("Module.", "Cell.")):
        return "(modules)"
    forward = _FORWARD.fullmatch(name)
    if forward:
        return forward["op"]
    return "(backward)" if name.endswith(".backward") else "(others)"


def _reason_to_skip(call: msprobe.Call, op: str) -> str | None:
    """What the index alone shows."""
    if op == "(modules)":
        return "a module is judged by the calls inside it, which level L1 or mix dumps"
    if op in ("(backward)", "(others)"):
        return "only forward calls are replayed"
    keywords = call.sections.get("kwargs") or {}
    if _IN_PLACE.fullmatch(op) or keywords.get("out") is not None:
        return "it writes in place, so the dumped inputs may be its results"
    if _RANDOM.fullmatch(op):
        return "it is random"
    leaves = [leaf for _, leaf in msprobe.leaves(call.sections)]
    tensors = [leaf for leaf in leaves if isinstance(leaf, msprobe.Tensor)]
    if any(tensor.size and tensor.data_name is None for tensor in tensors):
        return 'it has only statistics; dump with task "tensor"'
    if "input" not in call.sections or not call.sections.get("output"):
        return "its inputs or its results were not dumped"
    if sum(tensor.size for tensor in tensors) > MOST_ELEMENTS_IN_A_CALL:
        return f"it is past the limit of {MOST_ELEMENTS_IN_A_CALL:,} elements in a call"
    return None


def _replayed(call: msprobe.Call, prefix: str, device: Device, compatible: bool) -> ReplayedCall:
    op = _op_of(call.name)
    record = functools.partial(ReplayedCall, prefix + call.name, op)
    try:
        for _, leaf in msprobe.leaves(call.sections):
            if isinstance(leaf, msprobe.Tensor) and leaf.data_name is not None:
                call.file_of(leaf)  # Even in a call that is skipped, a missing file is damage.
        if reason := _reason_to_skip(call, op):
            return record("skipped", reason)
        return torch_side("replay").judge(call, op, device, compatible, record)
    except UnreadableError as error:
        return record("skipped", printable(str(error)), damaged=True)


def _indexes(root: Path) -> dict[str, Path]:
    with reading(root):
        root.stat()
    if not root.is_dir() and not folders.is_index(root):
        raise ArgumentError(f"{root}: expected the folder of an msprobe dump, not a file.")
    contents = folders.contents(root)
    for path in contents.files:
        if path.is_dir():
            raise ArgumentError(f"{path}: a link to a folder is not followed. Name its target.")
        if path.parent.name == msprobe.TENSORS and path.parent != root:
            raise ArgumentError(f"{path.parent.parent}: has no {msprobe.INDEX}, so it is cut off.")
    if not contents.indexes:
        raise ArgumentError(
            f"{root}: holds no {msprobe.INDEX}. Name the folder of an msprobe dump, step or rank."
        )
    return contents.indexes


def replay(dump: str | os.PathLike[str], *, device: Device, compatible: bool = False) -> Replay:
    """Runs each forward call of an msprobe dump again on the emulated chip, from its dumped inputs.

    A call is "equal" if the dumped result has the same bits, "rounding" if it is within a bound on
    what another order of additions and the last bit of a function explain, and "wrong" beyond
    that. An error is not passed on, so only the call that made it is named. A "skipped" call says
    why, and has not been checked. Needs the `torch` extra.

    Args:
        dump: the folder of a dump with `task="tensor"`, or of one of its steps or ranks.
        device: the chip, with the level and the HF32 settings that the card had.
        compatible: whether the card ran with `torch_npu.npu.use_compatible_impl(True)`.

    Example:
        >>> import json, pathlib, tempfile
        >>> import jnpu
        >>> index = {"data": {"Torch.rand.0.forward": {"input_args": [], "output": []}}}
        >>> with tempfile.TemporaryDirectory() as dump:
        ...     _ = pathlib.Path(dump, "dump.json").write_text(json.dumps(index))
        ...     result = jnpu.replay(dump, device=jnpu.Device("910B3"))
        >>> result[0]
        skipped: Torch.rand.0.forward: it is random
        >>> result.ok  # Nothing was checked.
        False
    """
    if not isinstance(device, Device):
        raise ArgumentError(f'device={device!r} must be a Device, such as jnpu.Device("910B3").')
    if not isinstance(dump, str | os.PathLike):
        raise ArgumentError(f"dump must be the path of a folder, not a {type(dump).__name__}.")
    indexes = _indexes(Path(dump))
    calls = []
    for label, index in indexes.items():
        prefix = printable(f"{label}/") if len(indexes) > 1 else ""
        calls += [_replayed(call, prefix, device, compatible) for call in msprobe.read_calls(index)]
    return Replay(tuple(calls), device)
