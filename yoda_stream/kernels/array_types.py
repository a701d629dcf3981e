"""Array annotations that state the dtype which a kernel was written for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]
Int8Array = NDArray[np.int8]
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]
UInt8Array = NDArray[np.uint8]
UInt32Array = NDArray[np.uint32]
UInt64Array = NDArray[np.uint64]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]

RecordArray = NDArray[Any]
"""A structured array. Its record dtype, such as `CELL`, is named in the docstring."""
Array = NDArray[Any]
"""For code that takes several dtypes."""
