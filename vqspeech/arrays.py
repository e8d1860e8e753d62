"""Type aliases for the NumPy arrays in signatures.

Kernels and structs are compiled from their annotations, so they need the aliases that also state
the number of dimensions.
"""

from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Float32 = NDArray[np.float32]
Float64 = NDArray[np.float64]
Int32 = NDArray[np.int32]
Int64 = NDArray[np.int64]

# A number that compiled code holds in single precision.
Float32Scalar = Annotated[float, np.float32]

_Table = TypeVar("_Table")
DERIVED = "derived"
# A struct's array that a kernel computes from its other fields, so that files need not store it.
Derived = Annotated[_Table, DERIVED]

Float32_1D = Annotated[NDArray[np.float32], np.float32, 1]
Float32_2D = Annotated[NDArray[np.float32], np.float32, 2]
Float32_3D = Annotated[NDArray[np.float32], np.float32, 3]
Float64_1D = Annotated[NDArray[np.float64], np.float64, 1]
Float64_2D = Annotated[NDArray[np.float64], np.float64, 2]
Float64_3D = Annotated[NDArray[np.float64], np.float64, 3]
Int8_1D = Annotated[NDArray[np.int8], np.int8, 1]
Int8_2D = Annotated[NDArray[np.int8], np.int8, 2]
Int8_3D = Annotated[NDArray[np.int8], np.int8, 3]
Int16_1D = Annotated[NDArray[np.int16], np.int16, 1]
Int16_2D = Annotated[NDArray[np.int16], np.int16, 2]
Int16_3D = Annotated[NDArray[np.int16], np.int16, 3]
Int32_1D = Annotated[NDArray[np.int32], np.int32, 1]
Int32_2D = Annotated[NDArray[np.int32], np.int32, 2]
Int32_3D = Annotated[NDArray[np.int32], np.int32, 3]
Int64_1D = Annotated[NDArray[np.int64], np.int64, 1]
UInt8_1D = Annotated[NDArray[np.uint8], np.uint8, 1]
UInt8_2D = Annotated[NDArray[np.uint8], np.uint8, 2]
UInt16_2D = Annotated[NDArray[np.uint16], np.uint16, 2]
UInt16_3D = Annotated[NDArray[np.uint16], np.uint16, 3]
UInt32_2D = Annotated[NDArray[np.uint32], np.uint32, 2]
Bool_1D = Annotated[NDArray[np.bool_], np.bool_, 1]
Bool_2D = Annotated[NDArray[np.bool_], np.bool_, 2]
Complex128_2D = Annotated[NDArray[np.complex128], np.complex128, 2]
