"""Lists the tensors of a file, a folder or an msprobe dump under names that two dumps can share."""

import collections
import functools
from pathlib import Path

from .._errors import ArgumentError
from .._leaf_order import has_own_order, leaves_in_order
from . import folders, msprobe
from .entries import Entry, Listing, UnreadableError, Values, check_inside, reading
from .numpy_files import Archives, list_numpy, list_safetensors
from .torch_files import Mappings, list_torch

_TORCH_SUFFIXES = (".pt", ".pth")
_SUFFIXES = (".npy", ".npz", ".safetensors", *_TORCH_SUFFIXES)


class Reader:
    """One dump. It holds at most one file open."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._archives = Archives()
        self._mappings = Mappings()
        is_file = not path.is_dir() and not folders.is_index(path)
        self._contents = None if is_file else folders.contents(path)

    def close(self) -> None:
        self._archives.close()

    @property
    def is_one_rank(self) -> bool:
        """Whether it is one step of one rank, which needs no label."""
        return self._contents is not None and len(self._contents.indexes) == 1

    def listing(self, labelled: bool) -> Listing:
        """With `labelled`, the name of an msprobe call starts with its step and rank."""
        if self._contents is None:
            return self._file(self._path)
        entries: dict[str, Entry] = {}
        for label, index in self._contents.indexes.items():
            entries |= self._calls(index, f"{label}/" if labelled else "")

        known = []
        passed_over = []
        for path in self._contents.files:
            if path.suffix.lower() in _SUFFIXES or path.is_dir():
                known.append(path)
            else:
                passed_over.append(str(path))
        # Without its suffix, x.pt meets the other folder's x.npy.
        stems = collections.Counter(path.with_suffix("") for path in known)
        for path in known:
            stem = path.with_suffix("")
            name = (stem if stems[stem] == 1 else path).relative_to(self._path).as_posix()
            entries |= self._file_in_folder(path, name)
        return Listing(entries, bool(self._contents.indexes), passed_over=tuple(passed_over))

    def _file(self, path: Path) -> Listing:
        suffix = path.suffix.lower()
        with reading(path):
            path.stat()  # A mistyped folder is missing, and not of a wrong format.
        if suffix not in _SUFFIXES:
            raise ArgumentError(
                f"{path}: expected a folder, or a .npy, .npz, .safetensors or .pt file. "
                "Other pickles are never read."
            )
        with reading(path):
            if suffix in _TORCH_SUFFIXES:
                return list_torch(path, self._mappings)
            tree: list[Entry] | dict[str, Entry]
            if suffix == ".safetensors":
                tree = list_safetensors(path)
            else:
                tree = list_numpy(path, self._archives)
        return Listing(dict(leaves_in_order(tree)), has_own_order(tree), isinstance(tree, list))

    def _file_in_folder(self, path: Path, name: str) -> dict[str, Entry]:
        try:
            check_inside(path, self._path)
            listing = self._file(path)
        except UnreadableError as error:
            return {name: Entry.unreadable(error)}
        if listing.is_unnamed and len(listing.entries) == 1:
            (entry,) = listing.entries.values()
            return {name: entry}
        return {name + inner: entry for inner, entry in listing.entries.items()}

    def _calls(self, index: Path, prefix: str) -> dict[str, Entry]:
        entries = {}
        for call in msprobe.read_calls(index):
            for path, leaf in msprobe.leaves(call.sections, prefix + call.name):
                if path in entries:
                    raise ArgumentError(f"{index}: two of its tensors have the name {path!r}.")
                if isinstance(leaf, msprobe.Tensor):
                    entries[path] = self._tensor(call, leaf)
                elif isinstance(leaf.value, int | float):
                    entries[path] = Entry(summary={"value": leaf.value}, is_argument=True)
        return entries

    def _tensor(self, call: msprobe.Call, tensor: msprobe.Tensor) -> Entry:
        summary = {"shape": tensor.shape, "dtype": tensor.dtype, **tensor.statistics}
        if tensor.data_name is None:
            return Entry(summary=summary)
        return Entry(functools.partial(self._open, call, tensor), summary)

    def _open(self, call: msprobe.Call, tensor: msprobe.Tensor) -> Values:
        path = call.file_of(tensor)
        if path.suffix.lower() in _TORCH_SUFFIXES:
            return self._mappings.open(path)
        # For MindSpore, and for NumPy arguments, msprobe writes .npy files.
        entries = self._file(path).entries
        if len(entries) != 1:
            raise UnreadableError(f"{path}: holds no single tensor.")
        (entry,) = entries.values()
        assert entry.open is not None
        return entry.open()
