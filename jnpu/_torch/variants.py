"""The functional form of an op that writes in place, or into `out=`."""

import functools

import torch

from . import private


@functools.cache
def functional_form(op: private.Op) -> private.Op | None:
    packet = getattr(getattr(torch.ops, op.namespace), private.base_name(op), None)
    if packet is None:
        return None
    wanted = [kind for _, kind in private.parameters(op)]
    candidates = [getattr(packet, overload) for overload in packet.overloads()]
    candidates = [each for each in candidates if not private.writes(each)]
    # An `out=` form lacks the options, such as dtype, that its output stands for.
    for spare_options in (False, True):
        for candidate in candidates:
            kinds = [kind for _, kind in private.parameters(candidate)]
            if (kinds[: len(wanted)] if spare_options else kinds) == wanted:
                return candidate
    return None
