"""The record that front ends hand to the analyses."""

import dataclasses

from .._chips.device import Device
from .._dtypes import Spec
from .._errors import DtypeError, Error
from .._plan.plan import Plan
from .._plan.promises import Claim
from .._plan.routing import Route
from .._source import Source
from ..ops._op import Op


@dataclasses.dataclass(frozen=True)
class Launch:
    """One operator that the chip is asked to run. It holds nothing of JAX's program.

    Attributes:
        op: what computes it. None if it rounds nothing, is left to the host, or cannot run.
        route: None if it is left to the host, or cannot run.
        error: why it cannot run.
        claim: what the vendor's promises say of it. None if no order in it can vary.
        own_device: whether the user's code named its device.
    """

    name: str
    device: Device
    inputs: tuple[Spec, ...]
    source: Source
    scope: str
    op: Op | None = None
    route: Route | None = None
    error: Error | None = None
    claim: Claim | None = None
    own_device: bool = False

    @property
    def claims(self) -> bool:
        return self.claim is not None

    @property
    def engine(self) -> str:
        """ "aicore", "aicpu", "host", "refused" or, if jnpu has no rule, "unknown"."""
        if self.error is not None:
            return "refused" if isinstance(self.error, DtypeError) else "unknown"
        return self.route.engine if self.route else "host"

    @property
    def plan(self) -> Plan:
        assert self.op is not None
        return self.op.plan(self.device, self.inputs)

    def at(self, source: Source, scope: str) -> "Launch":
        return dataclasses.replace(self, source=source, scope=scope)
