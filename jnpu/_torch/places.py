"""The line and the module of each op. One of a backward pass has those of its forward op."""

import collections

from .._source import Source, current_line
from . import private

_MOST_NODES = 2**18


class Places:
    def __init__(self) -> None:
        self._of_nodes: collections.OrderedDict[int, tuple[Source, str]] = collections.OrderedDict()

    def now(self, scope: str) -> tuple[Source, str, bool]:
        """Of the op that is running in `scope`, and whether it is part of a backward pass."""
        node = private.running_autograd_node()
        if node is not None:
            return *(self._of_nodes.get(node) or (current_line(), scope)), True
        place = current_line(), scope
        self._of_nodes.setdefault(private.newest_autograd_node(), place)
        if len(self._of_nodes) > _MOST_NODES:
            self._of_nodes.popitem(last=False)
        return *place, False
