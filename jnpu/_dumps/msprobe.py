"""Reads the `dump.json` that msprobe writes for each step and rank. All of it is untrusted."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import ArgumentError, LimitError
from .entries import UnreadableError, check_inside, printable

INDEX = "dump.json"
TENSORS = "dump_tensor_data"
STATISTICS = ("Max", "Min", "Mean", "Norm", "md5")
MOST_INDEX_BYTES = 2**28

_DEEPEST = 32
_SECTIONS = {"input_args": "input", "input_kwargs": "kwargs"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """What the index says of one tensor.

    Attributes:
        dtype: such as "torch.bfloat16".
        data_name: its file, or None if its values were not dumped.
    """

    dtype: str
    shape: tuple[int, ...]
    statistics: dict[str, float | str]
    data_name: str | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Plain:
    """Any other argument or result, with the name of its type."""

    kind: str
    value: Any


@dataclasses.dataclass(frozen=True)
class Call:
    """One item of the index.

    Attributes:
        name: such as "Functional.linear.0.forward".
        sections: "input", "kwargs", "output" and so on: lists and dicts of `Tensor` and `Plain`.
        folder: that of the index.
    """

    name: str
    sections: dict[str, Any]
    folder: Path

    def file_of(self, tensor: Tensor) -> Path:
        assert tensor.data_name is not None
        if not re.fullmatch(r"[^/\\]+", tensor.data_name) or not tensor.data_name.isprintable():
            raise UnreadableError(
                f"{tensor.data_name!r} is no name of a file in {TENSORS}, and is not followed."
            )
        path = self.folder / TENSORS / tensor.data_name
        check_inside(path, self.folder)
        return path


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Tensor | Plain]]:
    """With paths such as ".input.0"."""
    if isinstance(node, Tensor | Plain):
        yield path, node
    elif node is not None:
        children = node.items() if isinstance(node, dict) else enumerate(node)
        for key, child in children:
            yield from leaves(child, f"{path}.{key}")


def _tensor(node: dict[str, Any]) -> Tensor:
    shape = node.get("shape")
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a tensor has no valid shape")
    if not isinstance(node.get("dtype"), str):
        raise ValueError("a tensor has no dtype")
    if not isinstance(node.get("data_name"), str | None):
        raise ValueError("a tensor's data_name is not text")
    statistics = {name: node[name] for name in STATISTICS if node.get(name) is not None}
    if not all(isinstance(value, int | float | str) for value in statistics.values()):
        raise ValueError("a tensor's statistics are not numbers")
    return Tensor(node["dtype"], tuple(shape), statistics, node.get("data_name"))


def _parsed(node: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise ValueError(f"its arguments are nested more than {_DEEPEST} deep")
    if node is None:
        return None
    if isinstance(node, list):
        return [_parsed(child, depth + 1) for child in node]
    if not isinstance(node, dict):
        return Plain(type(node).__name__, node)
    kind = node.get("type")
    if not isinstance(kind, str):
        return {key: _parsed(child, depth + 1) for key, child in node.items()}
    if kind.endswith("Tensor") or "data_name" in node or "shape" in node:
        return _tensor(node)
    return Plain(kind, node.get("value"))


def _call(name: str, item: Any, folder: Path) -> Call:
    try:
        if not isinstance(item, dict):
            raise ValueError("it is not an object")
        for key, kind in (("input_args", list), ("input_kwargs", dict)):
            if not isinstance(item.get(key, kind()), kind):
                raise ValueError(f"its {key} is not a {kind.__name__}")
        sections = {_SECTIONS.get(key, str(key)): _parsed(value) for key, value in item.items()}
    except ValueError as error:
        raise ValueError(f"in {printable(name)}, {error}") from None
    return Call(printable(name), sections, folder)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("two of its entries have the same name")
    return found


def read_calls(index: Path) -> list[Call]:
    """In the order of execution."""
    check_inside(index, index.parent)
    size = index.stat().st_size
    if size > MOST_INDEX_BYTES:
        raise LimitError(
            f"{index}: {size:,} bytes are past the limit of {MOST_INDEX_BYTES:,}. "
            "Narrow the dump with msprobe's scope or list."
        )
    try:
        whole = json.loads(index.read_bytes(), object_pairs_hook=_without_duplicates)
        if not isinstance(whole, dict) or not isinstance(whole.get("data"), dict):
            raise ValueError('it has no object named "data"')
        return [_call(name, item, index.parent) for name, item in whole["data"].items()]
    except json.JSONDecodeError as error:
        raise ArgumentError(f"{index}: is cut off, or is not JSON: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{index}: is not an msprobe dump: {error}.") from None
