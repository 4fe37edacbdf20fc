"""The leaves of a pytree in the order in which its author reads them.

JAX flattens a dict by sorted keys, which loses the order of a model's layers and puts `layers.10`
before `layers.2`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.tree_util import keystr


class _Child(NamedTuple):
    name: str  # layers.2
    step: str  # ['layers.2']
    value: Any


def _children(node: Any) -> list[_Child] | None:
    """One level of a pytree, with a mapping's items as they were inserted. None for a leaf."""
    if isinstance(node, Mapping) and jax.tree_util.all_leaves([node]):
        node = dict(node)  # A class that JAX does not know, such as a model's output.
    entries = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if any(not path for path, _ in entries):
        return None
    children = [_Child(keystr(path, simple=True), keystr(path), child) for path, child in entries]
    if isinstance(node, Mapping):
        places = {str(key): place for place, key in enumerate(node)}
        children.sort(key=lambda child: places.get(child.name, 0))
    return children


def _sorted_as_text(children: list[_Child]) -> bool:
    names = [child.name for child in children]
    return names == sorted(names)


def numbers_by_value(name: str) -> list[str | int]:
    """A sort key that puts `layers.2` before `layers.10`."""
    pieces = re.split(r"(\d+)", name)  # Text and digits take turns, from text.
    return [int(piece) if piece.isdecimal() else piece for piece in pieces]


def has_own_order(tree: Any) -> bool:
    """Whether some mapping in `tree` is in an order that sorting its keys did not give it."""
    children = _children(tree) or []
    if isinstance(tree, Mapping) and not _sorted_as_text(children):
        return True
    return any(has_own_order(child.value) for child in children)


def leaves_in_order(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path. Names that are merely sorted as text are sorted by their numbers."""
    children = _children(tree)
    if children is None:
        yield path, tree
        return
    if _sorted_as_text(children):
        children.sort(key=lambda child: numbers_by_value(child.name))
    for child in children:
        yield from leaves_in_order(child.value, path + child.step)
