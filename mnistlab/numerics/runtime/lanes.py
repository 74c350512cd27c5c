"""A Numba type for one SIMD register of float32, so that kernels say exactly what is vectorised.

Lanes never mix, so their number cannot change a result.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

FEATURES = config.CPU_FEATURES if config.CPU_FEATURES is not None else get_host_cpu_features()
CPU = (binding.get_process_triple(), config.CPU_NAME or binding.get_host_cpu_name(), FEATURES)
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4
REGISTERS = 32 if LANES == 16 or CPU[0].startswith(("aarch64", "arm64")) else 16

# Ceilings for `rectify`. No number reaches NaN.
LINEAR, RELU = 0.0, float("nan")

INT32 = ir.IntType(32)
VECTOR = ir.VectorType(ir.FloatType(), LANES)
INDICES = ir.VectorType(INT32, LANES)
MASK = ir.VectorType(ir.IntType(1), LANES)


class Register(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


@register_model(Register)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, register: Register) -> None:
        super().__init__(manager, register, VECTOR if register == lanes else MASK)


lanes, mask = Register("lanes"), Register("mask")


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels. A parameter of `types.Array` is its address."""

    def declare(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *given: Any) -> Any:
            pairs = zip(parameters, given, strict=True)
            accepted = types.StarArgTuple.from_types([g if p is types.Array else p for p, g in pairs])

            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = [
                    context.make_array(kind)(context, builder, value).data if p is types.Array else value
                    for p, kind, value in zip(
                        parameters, accepted, cgutils.unpack_tuple(builder, packed[0]), strict=True
                    )
                ]
                return emit(builder, *values)

            return result(accepted), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return declare


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def vector_at(builder: Any, address: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(address, [offset]), VECTOR.as_pointer())


def broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, INDICES(None))


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding. A CPU without the instruction calls fmaf, which is exact too."""
    return call(builder, f"llvm.fma.v{LANES}f32", VECTOR, a, b, c)


splat = instruction(lanes, types.float32)(broadcast)
fma = instruction(lanes, lanes, lanes, lanes)(fused)


@instruction(lanes, types.Array, types.intp)
def load(builder: Any, address: Any, offset: Any) -> Any:
    """Always a whole vector: `buffers` leaves room for that after every array."""
    return builder.load(vector_at(builder, address, offset), align=4)


@instruction(types.float32, types.Array, types.intp)
def load_one(builder: Any, address: Any, offset: Any) -> Any:
    """A negative offset goes backwards, where an index would count from the end."""
    return builder.load(builder.gep(address, [offset]))


@instruction(types.void, types.Array, types.intp, types.float32)
def store_one(builder: Any, address: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.gep(address, [offset]))


def _leading(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", INDICES(list(range(LANES))), broadcast(builder, builder.trunc(count, INT32))
    )


leading = instruction(mask, types.intp)(_leading)


@instruction(lanes, types.Array, types.intp, types.intp)
def load_first(builder: Any, address: Any, offset: Any, count: Any) -> Any:
    """Read no more than `count` lanes, for memory that may end there. The others are 0."""
    source, value = vector_at(builder, address, offset), cgutils.alloca_once(builder, VECTOR)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (whole, part):
        with whole:
            builder.store(builder.load(source, align=4), value)
        with part:
            arguments = (source, INT32(4), _leading(builder, count), VECTOR(None))
            builder.store(call(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, *arguments), value)
    return builder.load(value)


def store_first(builder: Any, address: Any, offset: Any, value: Any, count: Any) -> None:
    """Write the first `count` lanes, or all of them if `count` is larger."""
    target = vector_at(builder, address, offset)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES))) as (whole, part):
        with whole:
            builder.store(value, target, align=4)
        with part:
            name = f"llvm.masked.store.v{LANES}f32.p0"
            call(builder, name, ir.VoidType(), value, target, INT32(4), _leading(builder, count))


store = instruction(types.void, types.Array, types.intp, lanes, types.intp)(store_first)


@instruction(types.void, types.Array, types.intp)
def prefetch(builder: Any, address: Any, offset: Any) -> None:
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        builder.gep(address, [offset]),
        INT32(0),
        INT32(3),
        INT32(1),
    )


@instruction(lanes, mask, lanes, lanes)
def where(builder: Any, condition: Any, yes: Any, no: Any) -> Any:
    return builder.select(condition, yes, no)


@instruction(types.int64, mask)
def bits(builder: Any, condition: Any) -> Any:
    """One bit a lane, the first lane lowest."""
    return builder.zext(builder.bitcast(condition, ir.IntType(LANES)), ir.IntType(64))


@instruction(mask, lanes, lanes)
def beats(builder: Any, challenger: Any, holder: Any) -> Any:
    """Greater, or NaN: the rule by which torch's maximum changes hands."""
    greater = builder.fcmp_ordered(">", challenger, holder)
    return builder.or_(greater, builder.fcmp_unordered("uno", challenger, challenger))


@instruction(lanes, lanes, types.float32)
def rectify(builder: Any, x: Any, ceiling: Any) -> Any:
    """ReLU, cut off at `ceiling`. Keeps NaN, and never gives -0. A ceiling of LINEAR leaves x as it is."""
    top = broadcast(builder, ceiling)
    above = builder.select(builder.fcmp_ordered("<=", x, VECTOR(None)), VECTOR(None), x)
    between = builder.select(builder.fcmp_ordered("<", top, above), top, above)
    return builder.select(builder.fcmp_ordered("==", ceiling, ceiling.type(LINEAR)), x, between)


@instruction(lanes, lanes, lanes, lanes, lanes)
def gated(builder: Any, gradient: Any, x: Any, low: Any, high: Any) -> Any:
    """+0 where x has reached a bound. A bound of NaN is none."""
    stopped = builder.or_(builder.fcmp_ordered("<=", x, low), builder.fcmp_ordered(">=", x, high))
    return builder.select(stopped, VECTOR(None), gradient)


@instruction(lanes, lanes)
def magnitude(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f32", VECTOR, x)


@instruction(lanes, lanes)
def power_of_two(builder: Any, x: Any) -> Any:
    """Moves the low bits of x, which hold the power + 127, into the exponent."""
    return builder.bitcast(builder.shl(builder.bitcast(x, INDICES), INDICES([23] * LANES)), VECTOR)


@instruction(types.float32, types.float32)
def square_root(builder: Any, x: Any) -> Any:
    """The CPU's own, where Numba's would name libm's."""
    return call(builder, "llvm.sqrt.f32", x.type, x)


@instruction(types.float64, types.float64)
def double_square_root(builder: Any, x: Any) -> Any:
    return call(builder, "llvm.sqrt.f64", x.type, x)


def _define(symbol: Callable[..., Any], result: Register, emit: Callable[..., Any]) -> None:
    operation = instruction(result, lanes, lanes)(emit)

    @overload(symbol)
    def _(a: Any, b: Any) -> Any:
        def apply(a: Any, b: Any) -> Any:
            return operation(a, b)

        apply.__qualname__ = symbol.__name__  # see jit.renamed
        return apply if a == b == lanes else None


_define(operator.add, lanes, lambda builder, a, b: builder.fadd(a, b))
_define(operator.sub, lanes, lambda builder, a, b: builder.fsub(a, b))
_define(operator.mul, lanes, lambda builder, a, b: builder.fmul(a, b))
_define(operator.truediv, lanes, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.eq, mask, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
_define(operator.lt, mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define(operator.le, mask, lambda builder, a, b: builder.fcmp_ordered("<=", a, b))


def stack_memory(dtype: Any, count: int) -> Any:
    """Make a function that gives a kernel a private array on its own stack."""

    @intrinsic
    def reserve(_: Any) -> Any:
        kind = types.Array(dtype, 1, "C")

        def generate(context: Any, builder: Any, *_: Any) -> Any:
            array = context.make_array(kind)(context, builder)
            data = cgutils.alloca_once(builder, context.get_data_type(dtype), size=count)
            data.align = 64
            length, size = (context.get_constant(types.intp, n) for n in (count, dtype.bitwidth // 8))
            context.populate_array(
                array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None
            )
            return array._getvalue()

        return kind(), generate

    return reserve
