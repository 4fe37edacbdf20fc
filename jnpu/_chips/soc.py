"""The chip descriptor. Its fields are the schema of the files in `socs/`; see docs/chips.md.

A field with a default came with format 2. The default turns its rule off.
"""

import dataclasses
from typing import Annotated, Literal, NewType

import jax

Basis = Literal["measured", "documented", "assumed"]
"""How a rule is known: from a device's output, from vendor source or docs, or by our choice."""

DtypeName = NewType("DtypeName", str)
Count = Annotated[int, range(1, 2**31)]
Threshold = Annotated[int, range(2**31)]  # 0 turns the rule off
Step = Literal[1, 2, 4, 8, 16]
Tile = tuple[Count, Count]
Interval = tuple[Threshold, Threshold]  # The lowest and the highest
Dtypes = tuple[DtypeName, ...]


def weakest(*bases: Basis) -> Basis:
    """A conclusion is known only as well as its least known premise."""
    return max(bases, key=("measured", "documented", "assumed").index)


@dataclasses.dataclass(frozen=True)
class Formats:
    bfloat16: bool
    overflow: tuple[Literal["ieee", "saturate"], ...]
    subnormals: Literal["kept", "flushed"]
    sqrt_keeps_subnormals: bool


NarrowName = Literal["int8", "int4", "float8_e4m3fn", "float8_e5m2", "hifloat8", "mxfp8", "mxfp4"]


@dataclasses.dataclass(frozen=True)
class NarrowFormat:
    """A format of 8 bits or fewer that the cube multiplies, and how many terms a step takes."""

    name: NarrowName
    step: Literal[1, 2, 4, 8, 16, 32, 64]


@dataclasses.dataclass(frozen=True)
class Cube:
    step: Step
    float32_step: Step
    hf32_step: Step
    hf32_bits: Annotated[int, range(23)]
    hf32_ties: Literal["even", "away"]
    float32_conv: bool
    probed: bool
    fp16_rounds_result: bool = False
    formats: tuple[NarrowFormat, ...] = ()


@dataclasses.dataclass(frozen=True)
class AtomicSplit:
    """A row of the vendor's tuning table: a float32 Linear layer that adds atomically."""

    cores: Count
    k: Count
    n: Count
    rows: tuple[Interval, ...]
    span: Count
    except_on: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class MatmulRules:
    tile: Tile
    rotate_min_k: Threshold
    rotate_chunk: Count
    split_chunk: Threshold
    split_tile: Tile
    split_small_side: Threshold
    split_small_min_k: Threshold
    stream_min_k: Threshold
    stream_k_per_core: Threshold
    stream_float32_tile: Tile
    float32_span: Threshold
    atomic_splits: tuple[AtomicSplit, ...] = ()
    strip_elements: Threshold = 0
    strip_max_rows: Threshold = 0
    strip_sides: Interval = (0, 0)
    strip_side_align: Count = 1
    strip_k: Interval = (0, 0)
    strip_n_below: Threshold = 0
    strip_align: Count = 1
    split_small_cores: Threshold = 0
    split_small_k_per_core: Count = 1
    split_transposed_side: Threshold = 0
    split_transposed_k: Interval = (0, 0)
    deep_min_k: Threshold = 0
    deep_tile: Tile = (1, 1)
    stream_k_align: Count = 1


@dataclasses.dataclass(frozen=True)
class VectorRules:
    lanes: Literal[1, 2, 4, 8, 16, 32, 64, 128, 256]
    tile: Count
    softmax_short_row: Threshold
    softmax_rows_per_core: Tile
    norm_chain_max: Threshold
    attention_block: Count
    attention_spans: Count
    sum_buffer: Threshold = 0
    sum_rows_per_buffer: Count = 1
    prefill_block: Threshold = 0
    decode_blocks: tuple[tuple[Count, Count], ...] = ()
    decode_split_percent: Threshold = 0
    decode_split_min_keys: Threshold = 0
    decode_part_keys: Count = 1


@dataclasses.dataclass(frozen=True)
class FusedRules:
    """The kernels that serving frameworks call. A pair is for 16-bit floats, then for float32."""

    add_rms_norm: Dtypes = ()
    swiglu: Dtypes = ()
    rotary: Dtypes = ()
    moe: Dtypes = ()
    rotary_only_half_of: Threshold = 0
    norm_scale_rounds_once: bool = False
    add_norm_rounds_twice: bool = False
    add_norm_unrounded_above: Threshold = 0
    add_norm_longest_row: tuple[Threshold, Threshold] = (0, 0)
    add_norm_tile: tuple[Count, Count] = (1, 1)
    swiglu_float32_by_sigmoid: bool = False


@dataclasses.dataclass(frozen=True)
class QuantizedRules:
    """How the quantise ops and the quantised matmuls differ between chips."""

    dynamic: Literal["divide", "multiply", "invert"] = "divide"
    long_row: tuple[Threshold, Threshold] = (0, 0)
    long_smoothed_row: tuple[Threshold, Threshold] = (0, 0)
    lone_scale_is_packed: bool = False
    decode_rows: Threshold = 0
    decode_skips_rows: Threshold = 0
    decode_skips_k: Interval = (0, 0)
    decode_skips_min_n: Threshold = 0
    expansion_rows: Threshold = 0
    bfloat16_weights_round_once: bool = False


@dataclasses.dataclass(frozen=True)
class Promotion:
    int32_division: Literal["never", "pairs", "promoted"]
    mixed_float_division: bool
    strided_division: bool
    scalar_rules: Literal["round", "widen"]
    truncate_operator: bool


@dataclasses.dataclass(frozen=True)
class RandomRules:
    stateless_ops: bool
    torch: Literal["aligned", "composed"]
    normal_v2_align: Count
    normal_v3_align: Count
    uniform_align: Count
    normal_v2_tile_align: Count
    normal_v2_tile_rounding: Literal["up", "down"]


@dataclasses.dataclass(frozen=True)
class AiCoreDtypes:
    """For each operator, the dtypes that run on the AI Core."""

    add: Dtypes
    sub: Dtypes
    mul: Dtypes
    real_div: Dtypes
    floor_div: Dtypes
    truncate_div: Dtypes
    neg: Dtypes
    abs: Dtypes
    exp: Dtypes
    sqrt: Dtypes
    cos: Dtypes
    log: Dtypes
    rsqrt: Dtypes
    erf: Dtypes
    sin: Dtypes
    reduce_mean: Dtypes
    sigmoid: Dtypes
    softmax: Dtypes
    log_softmax: Dtypes
    pow: Dtypes
    tanh: Dtypes
    gelu: Dtypes
    layer_norm: Dtypes
    relu: Dtypes
    rms_norm: Dtypes
    maximum: Dtypes
    minimum: Dtypes
    equal: Dtypes
    not_equal: Dtypes
    less: Dtypes
    less_equal: Dtypes
    greater_equal: Dtypes
    greater: Dtypes
    select: Dtypes
    reduce_sum: Dtypes
    reduce_max: Dtypes
    argmax: Dtypes
    cumsum: Dtypes
    sort: Dtypes
    topk: Dtypes
    gather: Dtypes
    gather_elements: Dtypes
    scatter_add: Dtypes
    matmul: Dtypes
    batch_matmul: Dtypes
    conv2d: Dtypes
    other: Dtypes


@dataclasses.dataclass(frozen=True)
class AiCpuRules:
    """What sends an op to the AI CPU although its dtype is on the AI Core's list."""

    present: bool
    casts: tuple[tuple[DtypeName, DtypeName], ...]
    float64_casts_on_core: tuple[tuple[DtypeName, DtypeName], ...]
    float8_casts: bool
    sort_of_one: bool
    sort_stable_ascending: bool
    sort_above: Threshold
    topk_above: Threshold
    scatter_axes: Literal["any", "swapped", "first or last", "last"]
    topk_int64_axis_below: Threshold = 0
    topk_int64_elements: Interval = (0, 0)
    gather_buffer_kib: Threshold = 0
    gather_above_kib: Threshold = 0
    gather_above_indices: Threshold = 0
    scatter_axis_below: Threshold = 0
    scatter_min_rows: Threshold = 0
    scatter_row_above_kib: Threshold = 0
    scatter_above_elements: Threshold = 0
    scatter_above_indices: Threshold = 0


@dataclasses.dataclass(frozen=True)
class TorchRules:
    """What torch_npu does on this chip."""

    fused_attention: bool = False
    exact_gelu: bool = False
    lowers_float32: bool = False


Cell = Literal[0, 1, 2, 3, "open", "never"]
"""The lowest level at which the vendor promises a property, or a public kernel shows it."""


@dataclasses.dataclass(frozen=True)
class Promise:
    """What may be relied on for one kind of op. Within the floor, nothing can plausibly vary."""

    run: Cell = "open"
    position: Cell = "open"
    batch: Cell = "open"
    floor: Threshold = 0
    float32_floor: Threshold = 0
    float32_batch_below: Threshold = 0
    batch_above: Threshold = 0


@dataclasses.dataclass(frozen=True)
class Promises:
    always_repeats: bool = False
    matmul: Promise = Promise()
    batch_matmul: Promise = Promise()
    sum: Promise = Promise()
    cumsum: Promise = Promise()
    softmax: Promise = Promise()
    rms_norm: Promise = Promise()
    layer_norm: Promise = Promise()
    attention: Promise = Promise()
    attention_backward: Promise = Promise()
    conv: Promise = Promise()
    grouped_matmul: Promise = Promise()
    quantized_matmul: Promise = Promise()
    weight_quantized_matmul: Promise = Promise()
    moe: Promise = Promise()
    batch_norm: Promise = Promise()
    weight_gradient: Promise = Promise()
    index_put: Promise = Promise()
    scatter_add: Promise = Promise()
    scatter_multiply: Promise = Promise()
    collective: Promise = Promise()


Race = Literal[
    "index_add",
    "index_put",
    "scatter_add",
    "embedding_backward",
    "rms_norm_backward",
    "conv_backward",
    "all_reduce",
]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Soc:
    """One chip variant: immutable, hashable, and a pytree without leaves.

    Get one from `jnpu.get_soc` or `jnpu.load_soc`. `assumed` lists the fields, such as
    `"matmul.rotate_chunk"`, whose values are stand-ins for something unpublished.

    Example:
        >>> import jnpu
        >>> soc = jnpu.get_soc("910B3")
        >>> soc.vector_cores, soc.basis("vector_cores"), soc.basis("vector.tile")
        (40, 'documented', 'assumed')
    """

    name: str
    family: str
    description: str
    real: bool
    arch: Count
    cube_cores: Count
    vector_cores: Count
    buffer_kib: Count
    max_level: Literal[0, 1, 2, 3]
    hccl_strict: bool
    order_basis: Basis
    races: tuple[Race, ...]
    assumed: tuple[str, ...]
    formats: Formats
    cube: Cube
    matmul: MatmulRules
    vector: VectorRules
    promotion: Promotion
    random: RandomRules
    aicore: AiCoreDtypes
    aicpu: AiCpuRules
    promises: Promises = Promises()
    torch: TorchRules = TorchRules()
    fused: FusedRules = FusedRules()
    quantized: QuantizedRules = QuantizedRules()

    def basis(self, *fields: str) -> Basis:
        """How well a rule that reads these fields is known."""
        tables = (field.partition(".")[0] for field in fields)
        if self.real and set(self.assumed).isdisjoint((*fields, *tables)):
            return "documented"
        return "assumed"

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name if self.real else f"{self.name} (not a real chip)"

    def __repr__(self) -> str:
        return f"<Soc {self}: {self.cube_cores} cube and {self.vector_cores} vector cores>"
