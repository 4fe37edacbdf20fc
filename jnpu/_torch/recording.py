"""Collects the launches of the installed device, each with the user's line."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

from .._audit.one_run import Seen
from .._dispatch.launch import Launch
from . import session
from .places import Places


@contextlib.contextmanager
def recording() -> Iterator[collections.Counter[Seen]]:
    now = session.current()
    seen: collections.Counter[Seen] = collections.Counter()
    places = Places()

    def listen(launches: Sequence[Launch]) -> None:
        source, scope, backward = places.now(now.scope)
        for launch in launches:
            if launch.claims or launch.engine == "aicpu":
                seen[Seen(launch.at(source, scope), backward)] += 1

    now.listener = listen
    try:
        with now.following_modules():
            yield seen
    finally:
        now.listener = None
