"""A JAX-backed functional emulator of Ascend NPU numerics."""

import importlib

from . import npu as npu
from . import ops as ops
from . import races as races
from . import random as random
from ._audit.api import assert_consistent as assert_consistent
from ._audit.api import audit as audit
from ._audit.finding import Finding as Finding
from ._audit.report import Report as Report
from ._audit.witness import Witness as Witness
from ._chips.device import Device as Device
from ._chips.files import get_soc as get_soc
from ._chips.files import list_socs as list_socs
from ._chips.files import load_soc as load_soc
from ._chips.soc import Soc as Soc
from ._compare import Comparison as Comparison
from ._dtypes import asarray as asarray
from ._dumps.replay import replay as replay
from ._dumps.verdicts import Replay as Replay
from ._dumps.verdicts import ReplayedCall as ReplayedCall
from ._emulate.transform import emulate as emulate
from ._errors import ArgumentError as ArgumentError
from ._errors import ChipError as ChipError
from ._errors import DivisionByZeroError as DivisionByZeroError
from ._errors import DtypeError as DtypeError
from ._errors import EndlessLoopError as EndlessLoopError
from ._errors import Error as Error
from ._errors import InconsistencyError as InconsistencyError
from ._errors import LimitError as LimitError
from ._errors import MissingExtraError as MissingExtraError
from ._errors import MissingKeyError as MissingKeyError
from ._errors import RevealError as RevealError
from ._errors import UnmodelledOpError as UnmodelledOpError
from ._from_torch import from_torch as from_torch
from ._from_torch import tensor_parallel as tensor_parallel
from ._inspect import plan as plan
from ._inspect import plans as plans
from ._levels import measure_levels as measure_levels
from ._order.order import Order as Order
from ._order.tree import Tree as Tree
from ._plan.lookup import route as route
from ._plan.plan import Plan as Plan
from ._plan.promotion import result_type as result_type
from ._plan.routing import Route as Route
from ._reveal import reveal as reveal
from ._routes import routes as routes
from ._sweep import Sweep as Sweep
from ._sweep import sweep as sweep
from ._values.comparing import compare as compare
from ._values.divergence import Divergence as Divergence
from ._values.divergence import OpComparison as OpComparison
from ._values.overflows import Headroom as Headroom
from ._values.overflows import Overflow as Overflow
from ._values.overflows import Overflows as Overflows
from ._values.overflows import overflows as overflows
from ._values.recording import Recorded as Recorded
from ._values.recording import Recording as Recording
from ._values.recording import record as record

__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    """`jnpu.plot` is imported on first use, because matplotlib is optional and slow to load."""
    if name == "plot":
        return importlib.import_module(".plot", __name__)
    raise AttributeError(f"module 'jnpu' has no attribute {name!r}")
