"""The factory that makes each op a JAX primitive.

A primitive stays recognisable in a jaxpr, so `plan`, `emulate` and `audit` can read it. Its kernel
is traced only at lowering, with 64-bit types on, where no transformation can retype it.

Operands have equal rank and broadcast along their leading axes. The first `mapped` of those come
from `vmap`: they are separate launches, which the planner does not see.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._chips.device import Device
from .._compat import result_aval
from .._dtypes import BF16, Spec
from .._errors import ArgumentError, DtypeError, Error, MissingKeyError
from .._plan.plan import Plan, Signature, Stage
from .._source import located


class Launch(NamedTuple):
    """Where an op runs: the device, how many leading axes are mapped, and the run's uint32 key."""

    device: Device
    mapped: int = 0
    key: Array | None = None


def _no_stages(*_: Any, **__: Any) -> tuple[Stage, ...]:
    return ()


def _mixes_nothing(*specs: Spec, **_: Any) -> list[tuple[int, ...]]:
    return [() for _ in specs]


class Op(Primitive):
    """A jnpu op. Each function takes the op's options as keywords.

    Args:
        check: `(device, *specs) -> Signature`. Raises for what the chip refuses. Sizes may be symbolic.
        kernel: `(plan, *operands) -> Array`; it also gets `key` if `may_race`.
        stages: `(device, *specs) -> stages`: the op's reductions.
        mixes: `(*specs) -> axes`: for each operand, the negative axes along which elements interact.
        may_race: whether the op takes the run's key, as its last operand.
    """

    def __init__(
        self,
        name: str,
        *,
        check: Callable[..., Signature],
        kernel: Callable[..., Array],
        stages: Callable[..., tuple[Stage, ...]] = _no_stages,
        mixes: Callable[..., Sequence[tuple[int, ...]]] = _mixes_nothing,
        may_race: bool = False,
    ) -> None:
        super().__init__(f"jnpu_{name}")
        self.check, self.kernel, self.stages, self.mixes, self.may_race = (
            check,
            kernel,
            stages,
            mixes,
            may_race,
        )
        self._compiled = jax.jit(
            self.bind, static_argnames=("device", "mapped", "keyed", "options")
        )
        self.def_impl(self.run_compiled)
        self.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[self] = self._batch
        mlir.register_lowering(self, self._lower)

    def __call__(self, launch: Launch, *operands: Array, **options: Any) -> Array:
        keys = [launch.key] if self.may_race and launch.key is not None else []
        frozen = tuple(sorted(options.items()))
        return self.bind(
            *operands,
            *keys,
            device=launch.device,
            mapped=launch.mapped,
            keyed=bool(keys),
            options=frozen,
        )

    @staticmethod
    def unpack(
        operands: Sequence[Any], params: dict[str, Any]
    ) -> tuple[Launch, Sequence[Any], dict[str, Any]]:
        """The arguments of the call that made an equation."""
        *operands, key = operands if params["keyed"] else (*operands, None)
        return Launch(params["device"], params["mapped"], key), operands, dict(params["options"])

    def plan(self, operands: Sequence[Any], params: dict[str, Any], *, stages: bool = True) -> Plan:
        """The plan of one launch. `operands` need only a shape and a dtype."""
        launch, operands, options = self.unpack(operands, params)
        specs = tuple(Spec(tuple(x.shape[launch.mapped :]), x.dtype) for x in operands)
        name = options.get("name", self.name.removeprefix("jnpu_"))
        try:
            output, route = self.check(launch.device, *specs, **options)
            route.required()
            if (
                output.dtype == BF16
                and not launch.device.soc.formats.bfloat16
                and route.op not in ("cast", "conv2d")
            ):
                raise DtypeError("The chip cannot store a bfloat16 result. Use float16 or float32.")
        except Error as error:
            raise type(error)(
                f"{name} of {', '.join(map(str, specs))} on {launch.device.soc}: {error}"
            ) from None
        reductions = self.stages(launch.device, *specs, **options) if stages else ()
        return Plan(name, launch.device, specs, output, route, reductions)

    def define_jvp(self, rule: Callable[..., Array | None]) -> None:
        """`rule(launch, result, operands, tangents)` gets None for a zero tangent."""

        def jvp(
            primals: Sequence[Array], tangents: Sequence[Any], **params: Any
        ) -> tuple[Array, Any]:
            result = self.bind(*primals, **params)
            launch, operands, options = self.unpack(primals, params)
            given = [
                None if isinstance(t, ad.Zero) or t.dtype == jax.dtypes.float0 else t
                for t in tangents
            ]
            if not jnp.issubdtype(result.dtype, jnp.inexact) or all(t is None for t in given):
                return result, ad.Zero(jax.typeof(result).to_tangent_aval())
            tangent = rule(launch, result, operands, given[: len(operands)], **options)
            return result, ad.Zero(
                jax.typeof(result).to_tangent_aval()
            ) if tangent is None else tangent

        ad.primitive_jvps[self] = jvp

    def define_transpose(self, rule: Callable[..., Array]) -> None:
        """`rule(launch, cotangent, position, operands)` returns the cotangent of one linear operand.

        Linear operands arrive as their abstract values.
        """

        def transpose(cotangent: Any, *args: Any, **params: Any) -> list[Array | None]:
            if isinstance(cotangent, ad.Zero):
                return [None] * len(args)
            launch, operands, options = self.unpack(
                [x.aval if ad.is_undefined_primal(x) else x for x in args], params
            )
            return [
                rule(launch, cotangent, position, operands, **options)
                if ad.is_undefined_primal(x)
                else None
                for position, x in enumerate(args)
            ]

        ad.primitive_transposes[self] = transpose

    def run_compiled(self, *operands: Array, **params: Any) -> Array:
        with jax.disable_jit(False):
            return self._compiled(*operands, **params)

    def _abstract_eval(self, *avals: Any, **params: Any) -> Any:
        output = self.plan(avals, params, stages=False).output
        launches = broadcast(*(aval.shape[: params["mapped"]] for aval in avals))
        return result_aval(Spec(launches + output.shape, output.dtype), avals)

    def _batch(
        self, operands: Sequence[Array], axes: Sequence[int | None], **params: Any
    ) -> tuple[Array, int]:
        moved = [
            lax.reshape(x, (1, *np.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes)
        ]
        return self.bind(*moved, **params | {"mapped": params["mapped"] + 1}), 0

    def _lower(self, context: Any, *values: Any, **params: Any) -> Any:
        plan, (result,) = self.plan(context.avals_in, params), context.avals_out
        if plan.races and not params["keyed"]:
            with located():
                raise missing_key(plan)

        def kernel(*args: Array) -> Array:
            launch, operands, options = self.unpack(args, params)
            if self.may_race:
                options["key"] = launch.key if plan.races else None
            if 0 in result.shape:
                return jnp.zeros(result.shape, result.dtype)
            return jnp.broadcast_to(self.kernel(plan, *operands, **options), result.shape)

        # Kernels run on each device's own shard, so they need not track what varies between shards.
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
        with (
            jax.enable_x64(True),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            return mlir.lower_fun(kernel, multiple_results=False)(
                context.replace(avals_in=plain), *values
            )


def missing_key(plan: Plan) -> MissingKeyError:
    return MissingKeyError(
        f"{plan.op} of {plan.inputs[0]} races on {plan.device}, so its bits depend on the run. "
        "Name the run with key=jax.random.key(0), or use level=1."
    )


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return lax.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        raise ArgumentError(
            f"The shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast."
        ) from None
