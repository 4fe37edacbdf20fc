"""Finds what a folder holds, without following links out of it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from .._leaf_order import numbers_by_value
from . import msprobe


class Contents(NamedTuple):
    """Both are sorted by name, with numbers by value.

    Attributes:
        indexes: each `dump.json` of msprobe's, by the step and rank that it is for.
        files: all that lies outside the folders of those, links to folders included.
    """

    indexes: dict[str, Path]
    files: list[Path]


def _fail(error: OSError) -> None:
    raise error


def _in_order(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: numbers_by_value(path.as_posix()))


def _label(index: Path, root: Path, indexes: list[Path]) -> str:
    """Such as "step0/rank1". A lone process is rank 0, as its id differs from run to run."""
    folder = index.parent
    if folder != root and re.fullmatch(r"proc\d+|rank", folder.name):
        peers = [other for other in indexes if other.parent.parent == folder.parent]
        if len(peers) == 1:
            folder = folder.with_name("rank0")
    return folder.relative_to(root).as_posix()


def is_index(path: Path) -> bool:
    return path.name.lower() == msprobe.INDEX


def contents(root: Path) -> Contents:
    """`root` is a folder, or a `dump.json`."""
    if is_index(root):
        return Contents({".": root}, [])
    indexes = []
    files = []
    for name, subfolders, names in os.walk(root, onerror=_fail):
        folder = Path(name)
        here = [folder / name for name in names]
        if index := next(filter(is_index, here), None):
            indexes.append(index)
            subfolders.clear()
        else:
            files += here
            files += [folder / name for name in subfolders if (folder / name).is_symlink()]
    labelled = {_label(index, root, indexes): index for index in _in_order(indexes)}
    return Contents(labelled, _in_order(files))
