"""A SIMD vector type of 16 float32 lanes for kernels, and its operations.

LLVM vectorizes simple loops automatically, but cannot keep a tile of accumulators in registers or
track an argmin. It splits these vectors to fit the CPU, so the same kernels run everywhere. There
are no bounds checks: callers pad arrays to a multiple of `LANES` with `round_up`.

Vectors have the operators +, −, * and /. A number is broadcast to every lane wherever a vector is
expected. The functions without a body are intrinsics, which `compiler/` defines.

Integer products take half the time and memory of float products. Integers are stored as the bit
patterns of float vectors and arrays, so `load` and `store` serve both. An integer lane holds four
bytes, a pair of int16 or one int32 accumulator.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

from vqspeech.arrays import Array, Float32
from vqspeech.kernels.decorators import inline

LANES = 16
# A quad is a 128-bit part of a vector. Shuffles within quads are fast on every processor.
QUAD_LANES = 4

_LN_2 = math.log(2)
_LOG2_E = 1 / _LN_2
_EXPONENT_BIAS = 127
_MANTISSA_SCALE = 2**23

# The annotations of a SIMD vector, which exists only in compiled code, and of an array index.
Vector = Any
Index = int | tuple[int, ...]


def _intrinsic(declaration: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(declaration)
    def refuse_call(*arguments: Any) -> NoReturn:
        raise TypeError(f"{declaration.__name__} can be called only from compiled code")

    return refuse_call


@inline
def round_up(count: int, multiple: int = LANES) -> int:
    """Return `count` rounded up to a multiple of `multiple`."""
    return -(-count // multiple) * multiple


@_intrinsic
def get_tile_vector_count() -> Any:
    """Return the vectors per row of a four-row register tile: 2 with AVX-512, otherwise 1.

    It is a compile-time constant, so the compiler eliminates accumulators that are never stored.
    """


@_intrinsic
def load(array: Float32, index: Index) -> Vector:
    """Load a vector from a C-contiguous float32 array, starting at `array[index]`."""


@_intrinsic
def load_partial(array: Float32, index: Index, count: int) -> Vector:
    """Load only the first `count` lanes, with 0 in the others. `count` is 1 or more."""


@_intrinsic
def load_integers(array: Array, index: Index) -> Vector:
    """Load `LANES` integers from a C-contiguous array at `array[index]`, converted to float32."""


@_intrinsic
def load_bfloat16_pairs(array: Array, index: Index) -> Any:
    """Load `LANES` int32 words at `array[index]`, and return their high and low bfloat16 halves."""


@_intrinsic
def load_quads(array: Float32, first: Index, second: Index, third: Index, fourth: Index) -> Vector:
    """Load each quad of a vector from its own index in a C-contiguous float32 array."""


@_intrinsic
def store_quad(array: Float32, index: Index, vector: Vector, quad: int) -> None:
    """Store the quad number `quad` of `vector`, starting at `array[index]`."""


@_intrinsic
def store(array: Float32, index: Index, vector: Vector) -> None:
    """Store `vector` in a C-contiguous float32 array, starting at `array[index]`."""


@_intrinsic
def store_partial(array: Float32, index: Index, count: int, vector: Vector) -> None:
    """Store only the first `count` lanes of `vector`. `count` is 1 or more."""


@_intrinsic
def store_int16(array: Float32, index: Index, vector: Vector) -> None:
    """Round `vector` to int16, and store it in `LANES // 2` floats starting at `array[index]`."""


@_intrinsic
def store_int8(array: Float32, index: Index, vector: Vector) -> None:
    """Round `vector`, and store each low byte in `LANES // 4` floats starting at `array[index]`."""


@_intrinsic
def splat(value: float) -> Vector:
    """Return a vector with `value` in every lane."""


@_intrinsic
def iota() -> Vector:
    """Return the vector of lane indices, 0 to 15."""


@_intrinsic
def shuffle(left: Vector, right: Vector, lane_indices: tuple[int, ...]) -> Vector:
    """Return the lanes `lane_indices` of `left` followed by `right`. The tuple must be constant."""


@_intrinsic
def select_less(left: Vector, right: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """Return `if_true` in the lanes where `left < right`, and `if_false` in the others."""


@_intrinsic
def compare_less(left: Vector, right: Vector) -> Any:
    """Return an integer mask in which bit i is set if `left < right` in lane i."""


@_intrinsic
def find_first_lane(mask: int) -> Any:
    """Return the index of the lowest set bit of `mask`."""


@_intrinsic
def truncate(vector: Vector) -> Vector:
    """Round each lane toward zero."""


@_intrinsic
def sqrt(vector: Vector) -> Vector:
    """Return the square root of each lane."""


@_intrinsic
def absolute(vector: Vector) -> Vector:
    """Return the magnitude of each lane."""


@_intrinsic
def reinterpret_as_float(vector: Vector) -> Vector:
    """Convert each lane to int32, and return the float32 with that bit pattern."""


@_intrinsic
def convert_int32_to_float(sums: Vector) -> Vector:
    """Convert the int32 accumulators in `sums` to float32 values."""


@_intrinsic
def add_pair_products(sums: Vector, left: Vector, right: Vector) -> Vector:
    """Add to each int32 lane of `sums` the dot product of its int16 pairs in `left` and `right`."""


@_intrinsic
def add_byte_products(sums: Vector, unsigned: Vector, signed: Vector) -> Vector:
    """Add to each int16 of `sums` the dot product of its byte pairs in `unsigned` and `signed`.

    Each such product must fit in int16. The sums wrap around.
    """


@_intrinsic
def reduce_sum(vector: Vector) -> Any:
    """Return the sum of the lanes, as float32."""


@_intrinsic
def reduce_min(vector: Vector) -> Any:
    """Return the minimum of the lanes, as float32."""


@_intrinsic
def _extract_exponent(vector: Vector) -> Vector:
    """Return the integer e for which each positive lane / 2^e lies between √½ and √2."""


@inline
def minimum(left: Vector, right: Vector) -> Vector:
    return select_less(left, right, left, right)


@inline
def maximum(left: Vector, right: Vector) -> Vector:
    return select_less(right, left, left, right)


@inline
def log(x: Vector) -> Vector:
    """Return ln(x) to float32 precision, for `x` from 1e-37 to 1e37."""
    exponent = _extract_exponent(x)
    mantissa = x * reinterpret_as_float((_EXPONENT_BIAS - exponent) * _MANTISSA_SCALE)
    t = (mantissa - 1) / (mantissa + 1)
    s = t * t
    return t * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9))))) + exponent * _LN_2


@inline
def exp(x: Vector) -> Vector:
    """Return e^x with a relative error of at most 4e-6, saturating at 2^±100."""
    y = x * _LOG2_E
    y = select_less(y, -100, -100, select_less(100, y, 100, y))
    biased_exponent = truncate(y + (_EXPONENT_BIAS + 0.5))
    t = (y - (biased_exponent - _EXPONENT_BIAS)) * _LN_2
    series = 1 + t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120)))))
    return series * reinterpret_as_float(biased_exponent * _MANTISSA_SCALE)


@inline
def approximate_exp(x: Vector) -> Vector:
    """Return e^x in half the time of `exp`, for `x` up to 50. It saturates at about e^−10.

    The relative error is 3e-6 where |x| is under 1, and 0.4% at 4.
    """
    t = maximum(x, -12)
    root = 1 + t * (1 / 8 + t * (1 / 8**2 / 2 + t * (1 / 8**3 / 6 + t * (1 / 8**4 / 24))))
    square = root * root
    return square * square * (square * square)


@inline
def cos_cycles(cycles: Vector) -> Vector:
    """Return cos(2π·cycles) within 1e-5, for `cycles` from -64 to a few hundred."""
    shifted = cycles + 64
    x = shifted - truncate(shifted + 0.5)
    t = (0.25 - select_less(x, 0, 0 - x, x)) * (2 * math.pi)
    s = t * t
    return t * (1 - s * (1 / 6 - s * (1 / 120 - s * (1 / 5040 - s * (1 / 362880)))))
