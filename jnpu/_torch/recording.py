"""Collects the launches of the installed device, each with the user's line."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

from .._audit.one_run import Seen
from .._dispatch.launch import Launch
from .._source import Source, current_line
from . import private, session

_MOST_NODES = 2**18


@contextlib.contextmanager
def recording() -> Iterator[collections.Counter[Seen]]:
    """A launch of a backward pass has the line and the module of its forward op."""
    now = session.current()
    seen: collections.Counter[Seen] = collections.Counter()
    forward_places: collections.OrderedDict[int, tuple[Source, str]] = collections.OrderedDict()

    def listen(launches: Sequence[Launch]) -> None:
        node = private.running_autograd_node()
        place = forward_places.get(node) if node is not None else None
        place = place or (current_line(), now.scope)
        if node is None:
            forward_places.setdefault(private.newest_autograd_node(), place)
            if len(forward_places) > _MOST_NODES:
                forward_places.popitem(last=False)
        for launch in launches:
            if launch.claims or launch.engine == "aicpu":
                seen[Seen(launch.at(*place), backward=node is not None)] += 1

    now.listener = listen
    try:
        with now.following_modules():
            yield seen
    finally:
        now.listener = None
