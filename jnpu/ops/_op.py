"""What an op declares, and the JAX primitive that carries every op.

A primitive stays recognisable in a jaxpr, so `plan`, `emulate` and `audit` can read it. Its kernel
is traced only at lowering, with 64-bit types on, where no transformation can retype it.

Operands have equal rank and broadcast along their leading axes. The first `mapped` of those come
from `vmap`: they are separate launches, which the planner does not see.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import _compat
from .._axes import Axes
from .._chips.device import Device
from .._dtypes import BF16, I32, Spec, is_inexact
from .._errors import ArgumentError, DtypeError, Error, MissingKeyError, UnmodelledOpError
from .._order.platform import lowering_for
from .._plan.plan import Plan, Signature, Stage
from .._plan.precision import LOWERED
from .._plan.promises import Claim
from .._source import current_line, located

Specs = Sequence[Spec]
Arrays = Sequence[Array]
Tangents = Sequence[Array | None]
"""One for each operand. None stands for zero."""


class Context(NamedTuple):
    """Where an op runs: the device, how many leading axes are mapped, and the run's uint32 key.

    Attributes:
        fused: whether its elementwise steps are parts of one kernel on a card, as are those of a
            fused op's derivative. They then flush subnormals.
    """

    device: Device
    mapped: int = 0
    key: Array | None = None
    fused: bool = False

    def without_key(self) -> "Context":
        return self._replace(key=None)


class Op(abc.ABC):
    """One kind of kernel. A subclass is a frozen dataclass, whose fields are the op's options.

    Attributes:
        name: what plans and reports call it.
        takes_key: whether it, or its derivative, can race.
        random: whether its result is drawn from its operands, which are keys.
        across_ranks: whether it is a collective.
        multiplies: whether its terms are products, so that it costs more than its arrays' sizes.
        linear: whether its result is a plain sum of its terms, which can therefore cancel.
        orders_its_outputs: whether its stages say in which order each output is added. A scatter's
            cannot: that depends on its indices.
        fused_derivative: whether a card runs its derivative as one kernel too.
        masked_term: the value of an operand's element that leaves the result as it is.
    """

    takes_key: ClassVar[bool] = False
    random: ClassVar[bool] = False
    across_ranks: ClassVar[bool] = False
    multiplies: ClassVar[bool] = False
    linear: ClassVar[bool] = False
    orders_its_outputs: ClassVar[bool] = True
    fused_derivative: ClassVar[bool] = False
    masked_term: ClassVar[float] = 0

    if TYPE_CHECKING:  # A field of some ops, and a constant of others.

        @property
        def name(self) -> str: ...

    @abc.abstractmethod
    def check(self, device: Device, operands: Specs) -> Signature:
        """The result's spec and the route. Raises for what the chip refuses."""

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        """Every reduction that the kernel performs."""
        return ()

    @abc.abstractmethod
    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        """Computes the result, adding only as the plan's stages say. `key` comes if they race."""

    @abc.abstractmethod
    def axes(self, operands: Specs) -> Axes:
        """Along which axes elements meet."""

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        """Which of the vendor's promises speak for it. None if it has no order that could vary."""
        stages = self.stages(device, operands)
        return Claim(None, max(stage.terms for stage in stages)) if stages else None

    def races_at_some_sizes(self, device: Device, operands: Specs) -> bool:
        """Whether a race can end again as the operands grow."""
        return False

    def jvp(
        self, context: Context, result: Array, operands: Arrays, tangents: Tangents
    ) -> Array | None:
        """The result's tangent, made of other ops. At least one of `tangents` is not zero."""
        raise UnmodelledOpError(f"{self.name} has no derivative.")

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        """The cotangent of the linear operand at `position`. Linear ones are abstract values."""
        raise UnmodelledOpError(f"{self.name} is not linear, so it cannot be transposed.")

    def check_values(self, device: Device, operands: Arrays) -> None:  # noqa: B027
        """Raises for values that the chip refuses. Called only where the values are at hand."""

    def for_witness(self, operands: Specs) -> tuple["Op", Specs]:
        """An op with the same orders, and its operands, that shows a change of order best."""
        return self, operands

    def witness_inputs(self, drawn: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        """One sample's inputs for a witness. Those `drawn` have random floats and zero integers."""
        return drawn

    def retyped(self, dtype: np.dtype) -> "Op | None":
        """The op with `dtype` for float32 and bfloat16 in its options; None if modes spare it."""
        op: Any = self
        return dataclasses.replace(op, dtype=dtype) if getattr(op, "dtype", I32) in LOWERED else op

    def __call__(self, context: Context, *operands: Array) -> Array:
        if context.device.precision is None:
            return self.bind(context, *operands)
        from ._precision import call_lowered  # Its casts are ops themselves.

        return call_lowered(self, context, operands)

    def bind(self, context: Context, *operands: Array) -> Array:
        """Launches the op in its operands' own dtypes."""
        keys = [context.key] if self.takes_key and context.key is not None else []
        return op_p.bind(
            *operands,
            *keys,
            op=self,
            device=context.device,
            mapped=context.mapped,
            keyed=bool(keys),
        )

    def signature(self, device: Device, operands: Specs) -> Signature:
        """`check`, with the refusals that all ops share and a message that names the call."""
        try:
            output, route = self.check(device, operands)
            route.required()
            unstorable = output.dtype == BF16 and not device.soc.formats.bfloat16
            if unstorable and route.op not in ("cast", "conv2d"):
                raise DtypeError("The chip cannot store a bfloat16 result. Use float16 or float32.")
        except Error as error:
            call = f"{self.name} of {', '.join(map(str, operands))} on {device.soc}"
            raise type(error)(f"{call}: {error}") from None
        return Signature(output, route)

    def plan(self, device: Device, operands: Specs) -> Plan:
        output, route = self.signature(device, operands)
        return Plan(
            self.name, device, tuple(operands), output, route, self.stages(device, operands)
        )


class Call(NamedTuple):
    """An equation of `op_p`, taken apart. Its operands are arrays or abstract values."""

    op: Op
    context: Context
    operands: Sequence[Any]

    @classmethod
    def of(cls, inputs: Sequence[Any], params: dict[str, Any]) -> "Call":
        *operands, key = inputs if params["keyed"] else (*inputs, None)
        return cls(params["op"], Context(params["device"], params["mapped"], key), operands)

    @property
    def specs(self) -> list[Spec]:
        """The operands of one launch."""
        return [Spec(tuple(x.shape[self.context.mapped :]), x.dtype) for x in self.operands]

    def plan(self) -> Plan:
        return self.op.plan(self.context.device, self.specs)


def missing_key(plan: Plan) -> MissingKeyError:
    return MissingKeyError(
        f"{plan.op} of {plan.inputs[0]} races on {plan.device}, so its bits depend on the run. "
        "Name the run with key=jax.random.key(0), or use level=1."
    )


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return lax.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        given = " and ".join(str(tuple(shape)) for shape in shapes)
        raise ArgumentError(f"The shapes {given} do not broadcast.") from None


op_p = Primitive("jnpu_op")
_compiled = jax.jit(op_p.bind, static_argnames=("op", "device", "mapped", "keyed"))


@op_p.def_impl
def _run_eagerly(*inputs: Array, **params: Any) -> Array:
    call = Call.of(inputs, params)
    call.op.check_values(call.context.device, call.operands)
    if jax.debug_nans.value or jax.debug_infs.value:
        return _run_checked(call, inputs, params)
    with jax.disable_jit(False):
        return _compiled(*inputs, **params)


def _run_checked(call: Call, inputs: Arrays, params: dict[str, Any]) -> Array:
    """`jax.debug_nans` reruns a program op by op. A kernel has no smaller steps to rerun."""
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        result = _compiled(*inputs, **params)
    checks = (("nan", jax.debug_nans, np.isnan), ("inf", jax.debug_infs, np.isinf))
    for kind, switch, is_invalid in checks:
        if switch.value and is_inexact(result.dtype) and is_invalid(np.asarray(result)).any():
            raise FloatingPointError(
                f"invalid value ({kind}) encountered in {call.op.name} on {call.context.device}"
                f"\n  at {current_line()}"
            )
    return result


@op_p.def_abstract_eval
def _abstract_eval(*avals: Any, **params: Any) -> Any:
    call = Call.of(avals, params)
    output = call.op.signature(call.context.device, call.specs).output
    launches = broadcast(*(aval.shape[: call.context.mapped] for aval in avals))
    return _compat.result_aval(Spec(launches + output.shape, output.dtype), avals)


def _batch(inputs: Arrays, axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    moved = [
        lax.reshape(x, (1, *np.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(inputs, axes)
    ]
    return op_p.bind(*moved, **params | {"mapped": params["mapped"] + 1}), 0


def _jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Array, Any]:
    result = op_p.bind(*primals, **params)
    op, context, operands = Call.of(primals, params)
    given = [
        None if isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0 else tangent
        for tangent in tangents[: len(operands)]
    ]
    tangent = None
    if is_inexact(result.dtype) and any(one is not None for one in given):
        tangent = op.jvp(context._replace(fused=op.fused_derivative), result, operands, given)
    if tangent is None:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, tangent


def _transpose(cotangent: Any, *inputs: Any, **params: Any) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(inputs)
    known_or_abstract = [x.aval if ad.is_undefined_primal(x) else x for x in inputs]
    op, context, operands = Call.of(known_or_abstract, params)
    return [
        op.transpose(context, cotangent, position, operands) if ad.is_undefined_primal(x) else None
        for position, x in enumerate(inputs)
    ]


def _lower(for_cpu: bool, lowering: Any, *values: Any, **params: Any) -> Any:
    plan = Call.of(lowering.avals_in, params).plan()
    (result,) = lowering.avals_out
    if plan.races and not params["keyed"]:
        with located():
            raise missing_key(plan)

    def kernel(*inputs: Array) -> Array:
        if 0 in result.shape:
            return jnp.zeros(result.shape, result.dtype)
        op, context, operands = Call.of(inputs, params)
        computed = op.kernel(plan, operands, context.key if plan.races else None)
        return jnp.broadcast_to(computed, result.shape)

    with (
        lowering_for(for_cpu),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return _compat.lower_inline(lowering, kernel, values)


batching.primitive_batchers[op_p] = _batch
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
mlir.register_lowering(op_p, functools.partial(_lower, False))
mlir.register_lowering(op_p, functools.partial(_lower, True), platform="cpu")
